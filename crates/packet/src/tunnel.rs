//! What the engine needs from a tunnel protocol.
//!
//! A protocol has two halves, and neither does I/O or reads a clock. Each packet thread has a
//! [`DataPlane`], which works on batches. One [`ControlPlane`], on a thread of its own, does the slow work.

use serde::{Deserialize, Serialize};

use crate::{Allocator, Bin, Frame, Now, Path, Time};

/// One peer's tunnel. Identifiers are small and get reused, so they can index a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TunnelId(pub u32);

impl TunnelId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A message of the protocol, without the carrier's headers.
pub struct Datagram {
    pub frame: Frame,
    pub path: Path,
    /// The carrier's traffic class.
    pub class: u8,
}

/// An IP packet on its way into or out of a tunnel. Coming out, it is unchecked and may have padding.
pub struct Inner {
    pub frame: Frame,
    pub tunnel: TunnelId,
    /// Going in, the packet's own ECN bits. Coming out, the carrier's.
    pub ecn: u8,
}

/// What a stage may use besides its batch.
pub struct Context {
    pub now: Time,
    pub allocator: Allocator,
    pub bin: Bin,
}

impl Context {
    pub fn new(allocator: Allocator) -> Self {
        Self { now: Time::default(), allocator, bin: Bin::default() }
    }
}

/// From a data plane to the control plane.
pub struct Mail<Message, Signal> {
    /// Anyone can cause these, so they are dropped when too many wait.
    pub messages: Vec<Message>,
    /// These are never dropped, so the protocol must bound them itself.
    pub signals: Vec<Signal>,
}

impl<Message, Signal> Default for Mail<Message, Signal> {
    fn default() -> Self {
        Self { messages: Vec::new(), signals: Vec::new() }
    }
}

/// Inbound, a batch passes `admit`, `open` and `accept`; outbound, `number`, `seal` and `dispatch`.
/// Each step keeps the order of the packets and leaves its input empty. `open` and `seal` see only the
/// batch, so any thread can run them. The last step may be another data plane's than the first.
pub trait DataPlane: Send + 'static {
    type Command: Clone + Send;
    type Message: Send;
    type Signal: Send;
    type Inbound: Default + Send;
    type Outbound: Default + Send;
    type Cipher: Default + Send;

    /// The most bytes that sealing adds to a packet of the full MTU.
    const OVERHEAD: usize;

    /// Whether `admit` would mail or drop this datagram, and never put it in the batch. Such are still let
    /// in under overload.
    fn is_vital(datagram: &[u8]) -> bool;

    /// A data plane for another thread. Make them all before the first command, and give each every command.
    fn sibling(&self) -> Self;
    fn apply(&mut self, command: Self::Command);
    fn mail(&mut self) -> &mut Mail<Self::Message, Self::Signal>;

    /// Finds each datagram's key, and mails the control plane's messages.
    fn admit(&mut self, datagrams: &mut Vec<Datagram>, batch: &mut Self::Inbound, context: &mut Context);
    fn open(cipher: &mut Self::Cipher, batch: &mut Self::Inbound);
    /// Lets through what is authentic and not a replay.
    fn accept(&mut self, batch: &mut Self::Inbound, packets: &mut Vec<Inner>, context: &mut Context);

    /// Where the tunnel's datagrams go. It may be slow.
    fn endpoint(&self, tunnel: TunnelId) -> Option<Path>;

    /// Whether `number` has work even without new packets.
    fn has_backlog(&self) -> bool;
    /// Gives each packet its key and nonce, or keeps a copy of it until there is a key.
    fn number(
        &mut self,
        packets: &mut Vec<Inner>,
        mtu: usize,
        batch: &mut Self::Outbound,
        context: &mut Context,
    );
    fn seal(cipher: &mut Self::Cipher, batch: &mut Self::Outbound);
    fn dispatch(batch: &mut Self::Outbound, datagrams: &mut Vec<Datagram>);
}

/// From the control plane to the data planes. The order matters.
pub enum Output<Command> {
    Command(Command),
    /// An expendable message is one that anyone can cause cheaply. It is left out if many wait.
    Send {
        message: Vec<u8>,
        path: Path,
        class: u8,
        is_expendable: bool,
    },
}

pub trait ControlPlane: Send + 'static {
    type Data: DataPlane;

    /// `crowded` says that messages arrive faster than they are handled.
    fn on_message(&mut self, now: Now, message: <Self::Data as DataPlane>::Message, crowded: bool);
    fn on_signal(&mut self, now: Now, signal: <Self::Data as DataPlane>::Signal);
    fn next_deadline(&self) -> Option<Time>;
    /// Does a bounded amount of work; the next deadline may be due already.
    fn on_deadline(&mut self, now: Now);
    fn outputs(&mut self) -> &mut Vec<Output<<Self::Data as DataPlane>::Command>>;
}
