//! What the engine needs from a tunnel protocol.
//!
//! A protocol has two halves, and neither does I/O or reads a clock. Each worker has a [`DataPlane`], which works on
//! batches. One [`ControlPlane`], on a thread of its own, does handshakes and timers.

use serde::{Deserialize, Serialize};

use crate::{Allocator, DropSink, Frame, Now, Path, Time, TunnelDrops};

/// One peer's tunnel. Identifiers are small and get reused, so they can index a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TunnelId(pub u32);

impl TunnelId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A message of the protocol, without the outer IP and UDP or TCP headers.
pub struct Datagram {
    pub frame: Frame,
    pub path: Path,
    /// The outer header's traffic class.
    pub class: u8,
}

/// An unencrypted IP packet entering or leaving a tunnel. One that leaves is unchecked, and may have padding.
pub struct Inner {
    pub frame: Frame,
    pub tunnel: TunnelId,
    /// Going in, the packet's own ECN bits. Coming out, those of the outer header.
    pub ecn: u8,
}

/// What every stage may use besides its packets.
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

/// What a data plane passes to the control plane.
pub struct Punted<Message, Event> {
    /// Handshake messages. Anyone can send them, so they are dropped when too many wait.
    pub messages: Vec<Message>,
    /// What has happened to a tunnel. Events are never dropped, so the protocol must bound their number itself.
    pub events: Vec<Event>,
}

impl<Message, Event> Default for Punted<Message, Event> {
    fn default() -> Self {
        Self { messages: Vec::new(), events: Vec::new() }
    }
}

/// A batch passes `look_up_keys`, `decrypt` and `check_replay` inbound; `assign_nonces`, `encrypt` and `emit` outbound.
/// Each step keeps the packets' order and empties its input. `decrypt` and `encrypt` see only the batch, so any thread
/// can run them. In a pipeline, one worker's data plane runs the first step and another's the last.
pub trait DataPlane: Sized + Send + 'static {
    type Command: Clone + Send;
    type Message: Send;
    type Event: Send;
    type Inbound: Default + Send;
    type Outbound: Default + Send;
    type Cipher: Default + Send;

    /// The most bytes that encryption adds to a packet of the full MTU.
    const OVERHEAD: usize;

    /// Whether `look_up_keys` would punt or drop this datagram, and never put it in the batch. Such datagrams are
    /// still accepted under overload. Those of a listener are never asked about.
    fn is_control(datagram: &[u8]) -> bool;

    /// Whether this looks like the start of a data message of the protocol, for any key. The engine uses it to find a
    /// routing loop through a second tunnel link. That test pads inner packets, so a protocol that forbids padding
    /// keeps the default.
    fn is_data(_datagram: &[u8]) -> bool {
        false
    }

    /// Turns a new data plane, which has had no command yet, into one for each worker. Give each every command.
    fn for_workers(self, count: usize) -> Vec<Self>;
    fn apply(&mut self, command: Self::Command);
    fn punted(&mut self) -> &mut Punted<Self::Message, Self::Event>;

    /// Finds each datagram's key, and punts handshake messages to the control plane.
    fn look_up_keys(
        &mut self,
        datagrams: &mut Vec<Datagram>,
        batch: &mut Self::Inbound,
        context: &mut Context,
    );
    fn decrypt(cipher: &mut Self::Cipher, batch: &mut Self::Inbound);
    /// Moves the packets that are authentic and no replays to `packets`, and drops the others.
    fn check_replay(&mut self, batch: &mut Self::Inbound, packets: &mut Vec<Inner>, context: &mut Context);

    /// Where the tunnel's datagrams go. This may take a lock, so it is not for every packet.
    fn endpoint(&self, tunnel: TunnelId) -> Option<Path>;

    /// Appends the datagrams that came before their key, and that the commands so far have given one.
    fn release_early_datagrams(&mut self, _datagrams: &mut Vec<Datagram>, _context: &mut Context) {}

    /// Whether [`Self::needs_one_sender`] may be true of any tunnel.
    fn may_need_one_sender(&self) -> bool {
        false
    }
    /// Whether the tunnel's datagrams must leave in the order of their nonces, because the far end's replay window may
    /// be small. One worker then gets all its packets for `assign_nonces`.
    fn needs_one_sender(&self, _tunnel: TunnelId) -> bool {
        false
    }

    /// Whether packets that have waited for a key may now be ready for `assign_nonces`.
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

/// What the control plane asks of the workers, which must carry these out in order.
pub enum ControlOutput<Command> {
    Command(Command),
    /// Sends a message. Anyone can provoke an expendable one, such as a cookie reply, so it is dropped if many wait.
    Send {
        message: Vec<u8>,
        path: Path,
        class: u8,
        is_expendable: bool,
    },
}

pub trait ControlPlane: Send + 'static {
    type Data: DataPlane;

    /// `is_under_load` says that messages arrive faster than they are handled.
    fn on_message(&mut self, now: Now, message: <Self::Data as DataPlane>::Message, is_under_load: bool);
    /// Events come by the thousand, so this must be cheap. Leave costly work to `on_deadline`.
    fn on_event(&mut self, now: Now, event: <Self::Data as DataPlane>::Event);
    fn next_deadline(&self) -> Option<Time>;
    /// Runs timers that are due. The work of one call is bounded, so the next deadline may be due already.
    fn on_deadline(&mut self, now: Now);
    fn outputs(&mut self) -> &mut Vec<ControlOutput<<Self::Data as DataPlane>::Command>>;

    /// What the control plane itself has dropped since the last call, of the tunnels that still exist.
    fn take_tunnel_drops(&mut self) -> TunnelDrops {
        TunnelDrops::default()
    }
}
