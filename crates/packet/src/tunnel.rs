//! What the engine needs from a tunnel protocol.
//!
//! A protocol has two halves, and neither does I/O or reads a clock. Each packet thread has a
//! [`DataPlane`], which works on batches. One [`ControlPlane`], on a thread of its own, does the slow work.

use serde::{Deserialize, Serialize};

use crate::{Allocator, DropSink, Frame, Now, Path, Time};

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
    pub sink: DropSink,
}

impl Context {
    pub fn new(allocator: Allocator) -> Self {
        Self { now: Time::default(), allocator, sink: DropSink::default() }
    }
}

/// From a data plane to the control plane.
pub struct Punted<Message, Event> {
    /// Anyone can cause these, so they are dropped when too many wait.
    pub messages: Vec<Message>,
    /// These are never dropped, so the protocol must bound them itself.
    pub events: Vec<Event>,
}

impl<Message, Event> Default for Punted<Message, Event> {
    fn default() -> Self {
        Self { messages: Vec::new(), events: Vec::new() }
    }
}

/// Inbound, a batch passes `look_up_keys`, `open` and `accept`; outbound, `number`, `seal` and `emit`.
/// Each step keeps the order of the packets and leaves its input empty. `open` and `seal` see only the
/// batch, so any thread can run them. The last step may be another data plane's than the first.
pub trait DataPlane: Send + 'static {
    type Command: Clone + Send;
    type Message: Send;
    type Event: Send;
    type Inbound: Default + Send;
    type Outbound: Default + Send;
    type Cipher: Default + Send;

    /// The most bytes that sealing adds to a packet of the full MTU.
    const OVERHEAD: usize;

    /// Whether `look_up_keys` would mail or drop this datagram, and never put it in the batch. Such are still let
    /// in under overload.
    fn is_control(datagram: &[u8]) -> bool;

    /// A data plane for another thread. Make them all before the first command, and give each every command.
    fn for_another_worker(&self) -> Self;
    fn apply(&mut self, command: Self::Command);
    fn punted(&mut self) -> &mut Punted<Self::Message, Self::Event>;

    /// Finds each datagram's key, and mails the control plane's messages.
    fn look_up_keys(
        &mut self,
        datagrams: &mut Vec<Datagram>,
        batch: &mut Self::Inbound,
        context: &mut Context,
    );
    fn decrypt(cipher: &mut Self::Cipher, batch: &mut Self::Inbound);
    /// Lets through what is authentic and not a replay.
    fn check_replay(&mut self, batch: &mut Self::Inbound, packets: &mut Vec<Inner>, context: &mut Context);

    /// Where the tunnel's datagrams go. It may be slow.
    fn endpoint(&self, tunnel: TunnelId) -> Option<Path>;

    /// Whether `number` has work even without new packets.
    fn has_backlog(&self) -> bool;
    /// Gives each packet its key and nonce, or keeps a copy of it until there is a key.
    fn assign_nonces(
        &mut self,
        packets: &mut Vec<Inner>,
        mtu: usize,
        batch: &mut Self::Outbound,
        context: &mut Context,
    );
    fn encrypt(cipher: &mut Self::Cipher, batch: &mut Self::Outbound);
    fn emit(batch: &mut Self::Outbound, datagrams: &mut Vec<Datagram>);
}

/// From the control plane to the data planes. The order matters.
pub enum ControlOutput<Command> {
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
    fn on_event(&mut self, now: Now, event: <Self::Data as DataPlane>::Event);
    fn next_deadline(&self) -> Option<Time>;
    /// Does a bounded amount of work; the next deadline may be due already.
    fn on_deadline(&mut self, now: Now);
    fn outputs(&mut self) -> &mut Vec<ControlOutput<<Self::Data as DataPlane>::Command>>;
}
