//! ESP: only what the sender has sent arrives, at most once and within the selectors, and no IV comes twice. A sender
//! that has the key may put anything under it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;
use lanegate_esp::*;
use lanegate_packet::tunnel::{Context, ControlOutput, ControlPlane, DataPlane, Datagram, Inner, TunnelId};
use lanegate_packet::{Now, Path};
use lanegate_sys::aes_gcm::{TAG_LEN, VectorAesGcm};

use crate::support::choices::Choices;
use crate::support::gateway::{ip, nets};
use crate::support::packet::Packet;
use crate::support::with_context;

const TUNNEL: TunnelId = TunnelId(1);
const SPI: u32 = 0x0102_0304;
const SUITES: [(Suite, usize, usize); 4] = [
    (Suite::AesGcm, 20, 0),
    (Suite::AesGcm, 36, 0),
    (Suite::ChaCha20Poly1305, 36, 0),
    (Suite::AesCbcHmacSha256, 16, 32),
];
/// The receiver lets only UDP from here to this port pass. The sender has no such bounds.
const PERMITTED: ([u8; 4], u16) = ([10, 1, 0, 2], 53);

struct End {
    control: EspControl,
    data: EspData,
}

fn now(context: &Context) -> Now {
    Now { time: context.now, wall: Duration::ZERO }
}

fn tunnel(sa: &Sa) -> TunnelConfig {
    let all = nets([0; 4], 0).map(|net| net.trunc());
    let destination_port = PortMask { port: PERMITTED.1, mask: u16::MAX };
    let permitted = |any: IpNet| {
        let source = ip(PERMITTED.0, any.addr().is_ipv6()).into();
        (Selector { protocol: 17, destination_port, ..Selector::between(source, any) }, true)
    };
    TunnelConfig {
        inbound: vec![InboundSa { sa: sa.clone(), selectors: all.map(permitted).into() }],
        outbound: all.map(|any| (Selector::between(any, any), Action::Protect(sa.clone()))).into(),
    }
}

impl End {
    /// The SA has carried the packets up to `sequence`.
    fn new(sa: &Sa, library: GcmLibrary, sequence: u64, now: Now) -> Self {
        let (mut control, data) = EspControl::new(library, |bytes| bytes.fill(0xff));
        control.set_tunnel(TUNNEL, tunnel(sa), now);
        let mut state = control.export();
        state.sas.iter_mut().for_each(|it| (it.last_sent, it.window.highest) = (sequence, sequence));
        control.import(&state, true, now).expect("the state is its own");
        Self { control, data }
    }

    fn obey(&mut self) {
        for output in self.control.outputs().drain(..) {
            if let ControlOutput::Command(command) = output {
                self.data.apply(command);
            }
        }
    }

    fn send(&mut self, packet: &[u8], context: &mut Context) -> Option<Vec<u8>> {
        self.obey();
        let mut packets = vec![Inner { frame: context.allocator.copy(packet)?, tunnel: TUNNEL, ecn: 0 }];
        let (mut batch, mut datagrams) = Default::default();
        self.data.assign_nonces(&mut packets, 1400, &mut batch, context);
        EspData::encrypt(&mut (), &mut batch);
        EspData::emit(&mut batch, &mut datagrams);
        datagrams.pop().map(|it| it.frame.to_vec())
    }

    fn receive(&mut self, messages: &[Vec<u8>], path: Path, context: &mut Context) -> Vec<Vec<u8>> {
        self.obey();
        let (mut datagrams, mut batch, mut packets) = Default::default();
        self.data.release_early_datagrams(&mut datagrams, context);
        let frames = messages.iter().filter_map(|bytes| context.allocator.copy(bytes));
        datagrams.extend(frames.map(|frame| Datagram { frame, path, class: 0 }));
        self.data.look_up_keys(&mut datagrams, &mut batch, context);
        EspData::decrypt(&mut (), &mut batch);
        self.data.check_replay(&mut batch, &mut packets, context);
        packets.iter().map(|it| it.frame.to_vec()).collect()
    }
}

/// A packet that no other step makes, and whether the receiver's selectors let it pass.
fn packet(step: usize, choices: &mut Choices) -> (Vec<u8>, bool) {
    let (is_v6, source, port) = (
        choices.one_in(2),
        choices.pick(&[PERMITTED.0, PERMITTED.0, [10, 1, 0, 3]]),
        choices.pick(&[53, 53, 54]),
    );
    let [from, to] = [source, [10, 2, 0, 2]].map(|octets| SocketAddr::new(ip(octets, is_v6), port));
    let len = choices.len_like(&[256, 768, 1372]);
    (
        Packet::udp(from, to, &[&step.to_be_bytes(), &*choices.filler(len)].concat()).bytes(),
        (source, port) == PERMITTED,
    )
}

/// An authentic message with any bytes for its packet, padding and trailer.
fn sealed(sa: &Sa, sequence: u64, choices: &mut Choices) -> Vec<u8> {
    let cipher = Cipher::new(&sa.keys, GcmLibrary::Ring, &[0; _]).expect("the keys fit the suite");
    let mut text = packet(0, choices).0;
    choices.damage(&mut text);
    text.resize((text.len() + 2).next_multiple_of(cipher.alignment()) - 2, 0);
    text.extend([choices.byte_like(&[0, 1]), choices.byte_like(&[4, 41, 59])]);
    text.truncate(if choices.one_in(16) { 0 } else { text.len() });
    let mut message = [SPI, sequence as u32].map(u32::to_be_bytes).concat();
    message.resize(cipher.front_len(), 0);
    message.extend([&text[..], &[0; TAG_LEN]].concat());
    cipher.seal(sequence, sa.has_esn.then_some((sequence >> 32) as u32), &mut message);
    message
}

fn run_link(choices: &mut Choices, context: &mut Context) {
    let (suite, key_len, mac_len) = choices.pick(&SUITES);
    let keys = Keys::new(suite, &[7; 36][..key_len], &[8; 32][..mac_len]).expect("the lengths fit the suite");
    let path = Path { via: IN_UDP, ..Path::to(([192, 0, 2, 2], 4500).into()) };
    let sa = Sa { has_esn: choices.one_in(2), ..Sa::new(SPI, keys, path) };
    let vector = VectorAesGcm::get().map_or(GcmLibrary::Ring, GcmLibrary::IpsecMb);
    let start = choices.pick(&[0, (1 << 32) - 20]);
    let [mut sender, mut receiver, mut other_receiver] =
        [(); 3].map(|()| End::new(&sa, choices.pick(&[vector, GcmLibrary::Ring]), start, now(context)));
    // Each message with its packet, if that must still arrive.
    let (mut sent, mut ivs) = (Vec::<(Vec<u8>, _)>::new(), HashSet::new());
    choices.steps(60, |choices| match choices.below(8) {
        0..3 => {
            let (packet, may_pass) = packet(sent.len(), choices);
            let Some(message) = sender.send(&packet, context) else {
                return assert!(!sa.has_esn && start + sent.len() as u64 == u64::from(u32::MAX));
            };
            assert!(ivs.insert(message[8..16].to_vec()));
            sent.push((message, may_pass.then_some(packet)));
        }
        3..6 if !sent.is_empty() => {
            let (mut messages, mut expected, count) = (Vec::new(), Vec::new(), 1 + choices.below(4));
            for _ in 0..count {
                let (mut message, is_damaged) =
                    (sent[choices.below(sent.len())].0.clone(), choices.one_in(3));
                is_damaged.then(|| choices.damage(&mut message));
                expected.extend(sent.iter_mut().find(|it| it.0 == message).and_then(|it| it.1.take()));
                messages.push(message);
            }
            let path = Path { port: choices.pick(&[4500, 14_500]), ..path };
            assert_eq!(receiver.receive(&messages, path, context), expected);
        }
        6 => {
            let message = sealed(&sa, start + u64::from(choices.u16()), choices);
            let passed = other_receiver.receive(&[message], path, context);
            let is_permitted = |packet: &Vec<u8>| match ip(PERMITTED.0, packet[0] >> 4 == 6) {
                std::net::IpAddr::V4(source) => packet[12..16] == source.octets(),
                std::net::IpAddr::V6(source) => packet[8..24] == source.octets(),
            };
            assert!(passed.iter().all(is_permitted));
        }
        _ => {
            context.now = context.now + Duration::from_secs(1);
            for config in [TunnelConfig::default(), tunnel(&sa)] {
                sender.control.set_tunnel(TUNNEL, config.clone(), now(context));
                receiver.control.set_tunnel(TUNNEL, config, now(context));
            }
        }
    });
}

pub fn run(bytes: &[u8]) {
    with_context(|context| run_link(&mut Choices(bytes), context));
}
