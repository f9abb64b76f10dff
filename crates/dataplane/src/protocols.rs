//! WireGuard and ESP side by side, as one protocol for the engine. A datagram is ESP's if it has come by a listener,
//! and an inner packet if its tunnel is one of ESP's. Until there is such a tunnel, whole batches go to WireGuard
//! unexamined.

use lanegate_esp::{self as esp, EspControl, EspData, GcmLibrary, Notice};
use lanegate_packet::tunnel::{
    Context, ControlOutput, ControlPlane, DataPlane, Datagram, Inner, Punted, TunnelId,
};
use lanegate_packet::{Now, Path, Time, TunnelDrops, Via};
use lanegate_wireguard::{Entropy, WireGuardControl, WireGuardData};

type WireGuardMessage = <WireGuardData as DataPlane>::Message;

#[derive(Clone)]
pub enum Command {
    WireGuard(<WireGuardData as DataPlane>::Command),
    Esp(esp::Command),
}

pub enum Event {
    WireGuard(<WireGuardData as DataPlane>::Event),
    Esp(Box<Notice>),
}

pub struct Protocols {
    pub wireguard: WireGuardControl,
    pub esp: EspControl,
    outputs: Vec<ControlOutput<Command>>,
}

pub struct ProtocolsData {
    wireguard: WireGuardData,
    esp: EspData,
    punted: Punted<WireGuardMessage, Event>,
    /// ESP's share of a batch. These are here only so that their memory is reused.
    datagrams: Vec<Datagram>,
    packets: Vec<Inner>,
}

impl Protocols {
    pub fn new(library: GcmLibrary) -> (Self, ProtocolsData) {
        let fill = |bytes: &mut [u8]| getrandom::fill(bytes).expect("the kernel gives random bytes");
        let ((wireguard, wireguard_data), (esp, esp_data)) =
            (WireGuardControl::new(Entropy::new(fill)), EspControl::new(library, fill));
        (Self { wireguard, esp, outputs: Vec::new() }, ProtocolsData::new(wireguard_data, esp_data))
    }

    /// Whether tunnels may send and answer.
    pub fn set_up(&mut self, is_up: bool, now: Now) {
        self.wireguard.set_up(is_up, now.time);
        self.esp.set_up(is_up, now);
    }
}

impl ProtocolsData {
    fn new(wireguard: WireGuardData, esp: EspData) -> Self {
        Self { wireguard, esp, punted: Punted::default(), datagrams: Vec::new(), packets: Vec::new() }
    }
}

/// Moves the items that `is_chosen` picks to `chosen`, which is empty. Most batches are of one protocol.
#[inline(always)]
fn split<T>(all: &mut Vec<T>, chosen: &mut Vec<T>, is_chosen: impl Fn(&T) -> bool) {
    match all.iter().filter(|item| is_chosen(item)).count() {
        0 => {}
        count if count == all.len() => std::mem::swap(all, chosen),
        _ => chosen.extend(all.extract_if(.., |item| is_chosen(item))),
    }
}

impl DataPlane for ProtocolsData {
    type Command = Command;
    type Message = WireGuardMessage;
    type Event = Event;
    type Inbound = (<WireGuardData as DataPlane>::Inbound, <EspData as DataPlane>::Inbound);
    type Outbound = (<WireGuardData as DataPlane>::Outbound, <EspData as DataPlane>::Outbound);
    type Cipher = <WireGuardData as DataPlane>::Cipher;

    const OVERHEAD: usize = EspData::OVERHEAD;

    #[inline]
    fn is_control(datagram: &[u8]) -> bool {
        WireGuardData::is_control(datagram)
    }

    #[inline]
    fn is_data(datagram: &[u8]) -> bool {
        WireGuardData::is_data(datagram)
    }

    fn for_workers(self, count: usize) -> Vec<Self> {
        let pairs = self.wireguard.for_workers(count).into_iter().zip(self.esp.for_workers(count));
        pairs.map(|(wireguard, esp)| Self::new(wireguard, esp)).collect()
    }

    fn apply(&mut self, command: Command) {
        match command {
            Command::WireGuard(command) => self.wireguard.apply(command),
            Command::Esp(command) => self.esp.apply(command),
        }
    }

    #[inline]
    fn punted(&mut self) -> &mut Punted<WireGuardMessage, Event> {
        let (wireguard, esp) = (self.wireguard.punted(), self.esp.punted());
        if !wireguard.messages.is_empty() || !wireguard.events.is_empty() || !esp.events.is_empty() {
            self.punted.messages.append(&mut wireguard.messages);
            self.punted.events.extend(wireguard.events.drain(..).map(Event::WireGuard));
            self.punted.events.extend(esp.events.drain(..).map(|notice| Event::Esp(notice.into())));
        }
        &mut self.punted
    }

    fn look_up_keys(
        &mut self,
        datagrams: &mut Vec<Datagram>,
        batch: &mut Self::Inbound,
        context: &mut Context,
    ) {
        if self.esp.has_had_tunnels() {
            split(datagrams, &mut self.datagrams, |datagram| matches!(datagram.path.via, Via::Listener(_)));
            self.esp.look_up_keys(&mut self.datagrams, &mut batch.1, context);
        }
        self.wireguard.look_up_keys(datagrams, &mut batch.0, context);
    }

    fn decrypt(cipher: &mut Self::Cipher, (wireguard, esp): &mut Self::Inbound) {
        WireGuardData::decrypt(cipher, wireguard);
        EspData::decrypt(&mut (), esp);
    }

    fn check_replay(
        &mut self,
        (wireguard, esp): &mut Self::Inbound,
        packets: &mut Vec<Inner>,
        context: &mut Context,
    ) {
        self.wireguard.check_replay(wireguard, packets, context);
        self.esp.check_replay(esp, packets, context);
    }

    fn endpoint(&self, tunnel: TunnelId) -> Option<Path> {
        self.wireguard.endpoint(tunnel)
    }

    fn release_early_datagrams(&mut self, datagrams: &mut Vec<Datagram>, context: &mut Context) {
        self.esp.release_early_datagrams(datagrams, context);
    }

    #[inline]
    fn may_need_one_sender(&self) -> bool {
        self.esp.may_need_one_sender()
    }

    #[inline]
    fn needs_one_sender(&self, tunnel: TunnelId) -> bool {
        self.esp.needs_one_sender(tunnel)
    }

    #[inline]
    fn has_backlog(&self) -> bool {
        self.wireguard.has_backlog()
    }

    fn assign_nonces(
        &mut self,
        packets: &mut Vec<Inner>,
        mtu: usize,
        batch: &mut Self::Outbound,
        context: &mut Context,
    ) {
        if self.esp.has_had_tunnels() {
            split(packets, &mut self.packets, |packet| self.esp.has_tunnel(packet.tunnel));
            self.esp.assign_nonces(&mut self.packets, mtu, &mut batch.1, context);
        }
        self.wireguard.assign_nonces(packets, mtu, &mut batch.0, context);
    }

    fn encrypt(cipher: &mut Self::Cipher, (wireguard, esp): &mut Self::Outbound) {
        WireGuardData::encrypt(cipher, wireguard);
        EspData::encrypt(&mut (), esp);
    }

    fn emit((wireguard, esp): &mut Self::Outbound, datagrams: &mut Vec<Datagram>) {
        WireGuardData::emit(wireguard, datagrams);
        EspData::emit(esp, datagrams);
    }
}

fn wrapped<T>(output: ControlOutput<T>, wrap: fn(T) -> Command) -> ControlOutput<Command> {
    match output {
        ControlOutput::Command(command) => ControlOutput::Command(wrap(command)),
        ControlOutput::Send { message, path, class, is_expendable } => {
            ControlOutput::Send { message, path, class, is_expendable }
        }
    }
}

impl ControlPlane for Protocols {
    type Data = ProtocolsData;

    fn on_message(&mut self, now: Now, message: WireGuardMessage, is_under_load: bool) {
        self.wireguard.on_message(now, message, is_under_load);
    }

    fn on_event(&mut self, now: Now, event: Event) {
        match event {
            Event::WireGuard(event) => self.wireguard.on_event(now, event),
            Event::Esp(notice) => self.esp.on_event(now, *notice),
        }
    }

    fn next_deadline(&self) -> Option<Time> {
        self.wireguard.next_deadline().into_iter().chain(self.esp.next_deadline()).min()
    }

    fn on_deadline(&mut self, now: Now) {
        self.wireguard.on_deadline(now);
        self.esp.on_deadline(now);
    }

    fn outputs(&mut self) -> &mut Vec<ControlOutput<Command>> {
        // The lists are taken and not drained, so that one large change does not keep its memory.
        let (wireguard, esp) = (std::mem::take(self.wireguard.outputs()), std::mem::take(self.esp.outputs()));
        self.outputs.extend(wireguard.into_iter().map(|output| wrapped(output, Command::WireGuard)));
        self.outputs.extend(esp.into_iter().map(|output| wrapped(output, Command::Esp)));
        &mut self.outputs
    }

    fn take_tunnel_drops(&mut self) -> TunnelDrops {
        self.wireguard.take_tunnel_drops()
    }
}
