//! The XFRM reader and follower: no messages, in any order, cause a panic or make a stale key usable.
//!
//! `recorded` has the netlink messages that Linux 6.1 sent in the guest of `make test-ipsec`, while strongSwan 5.9.8
//! ran the connection of the site-to-site guide. Their keys have protected only that guest's pings.

#[cfg(test)]
mod replay;

use std::time::Duration;

use lanegate::fuzzing::{Follower, XfrmMessage, XfrmRequest, read_xfrm};
use lanegate_esp::{Action, EspControl, GcmLibrary, Sa, SaReport, TunnelConfig};
use lanegate_packet::tunnel::TunnelId;
use lanegate_packet::{Now, Time};

use crate::support::choices::Choices;

const INTERFACE_ID: u32 = 42;

/// The events of one tunnel, in this order. Its SAs have AES-128-GCM and ESN, as protocol 50 in IPv4.
const TRAP: &[u8] = include_bytes!("recorded/trap.bin");
const ESTABLISHED: &[u8] = include_bytes!("recorded/established.bin");
const OUR_REKEY: &[u8] = include_bytes!("recorded/our-rekey.bin");
const THEIR_REKEY: &[u8] = include_bytes!("recorded/their-rekey.bin");
const MOBIKE: &[u8] = include_bytes!("recorded/mobike.bin");
const CLOSED: &[u8] = include_bytes!("recorded/closed.bin");
/// All SAs and policies, three pings after [`ESTABLISHED`].
const DUMP: &[u8] = include_bytes!("recorded/dump.bin");
/// Each of these starts another tunnel. The last has no interface id.
const CBC_IN_UDP_IN_IPV6: &[u8] = include_bytes!("recorded/cbc-in-udp-in-ipv6.bin");
const SHA1: &[u8] = include_bytes!("recorded/sha1.bin");
const OF_HOST: &[u8] = include_bytes!("recorded/of-host.bin");
const FLUSH: &[u8] = include_bytes!("recorded/flush.bin");

const ALL: [&[u8]; 11] = [
    ESTABLISHED,
    OUR_REKEY,
    THEIR_REKEY,
    MOBIKE,
    CLOSED,
    TRAP,
    DUMP,
    CBC_IN_UDP_IN_IPV6,
    SHA1,
    OF_HOST,
    FLUSH,
];

/// A follower whose gateway has started while the kernel had these SAs and policies.
fn started_with(dump: &[u8]) -> Follower {
    let mut follower = Follower::default();
    follower.add_tunnel(INTERFACE_ID, false);
    follower.take_dump(read_xfrm(dump).collect(), Time::default());
    follower
}

fn outbound(config: &TunnelConfig) -> impl Iterator<Item = &Sa> {
    config.outbound.iter().filter_map(|(_, it)| if let Action::Protect(sa) = it { Some(sa) } else { None })
}

fn damage(recorded: &[u8], choices: &mut Choices) -> Vec<u8> {
    let (mut bytes, count) = (recorded.to_vec(), choices.below(4));
    choices
        .steps(count, |choices| bytes[choices.below(recorded.len())] = choices.byte_like(&[0, 1, 4, 0xff]));
    bytes.truncate(if choices.one_in(4) { choices.below(recorded.len()) } else { recorded.len() });
    bytes
}

/// Makes all that the supervisor makes of the tunnel.
fn use_tunnel(follower: &mut Follower, now: Time) -> TunnelConfig {
    follower.update_listeners();
    let view = follower.view(INTERFACE_ID).expect("the tunnel stays");
    let config = view.config();
    assert!(!view.explain().contains(char::is_control));
    for (_, sa) in view.fresh_sas() {
        XfrmRequest::set_counters(sa, SaReport { highest_received: 1, ..SaReport::default() }).encode(1);
        XfrmRequest::expire(sa, true).encode(1);
    }
    for (_, action) in &config.outbound {
        if let Action::Acquire(index) = action {
            let (policy, template) = view.waiting_policy(*index).expect("a demand finds its policy");
            XfrmRequest::acquire(policy, template).encode(1);
        }
    }
    let (mut control, _) = EspControl::new(GcmLibrary::Ring, |bytes| bytes.fill(1));
    control.set_tunnel(TunnelId(0), config.clone(), Now { time: now, wall: Duration::ZERO });
    config
}

pub fn run(bytes: &[u8]) {
    let (mut choices, mut now) = (Choices(bytes), Time::default());
    let dump = choices.pick(&[DUMP, ESTABLISHED, MOBIKE, TRAP]);
    let key = |it| if let XfrmMessage::Sa(sa) = it { sa.keys.ok() } else { None };
    let (stale, mut follower): (Vec<_>, _) = (read_xfrm(dump).filter_map(key).collect(), started_with(dump));
    // All steps together are shorter than the time for which a key is remembered.
    choices.steps(20, |choices| {
        now = now + Duration::from_secs(2);
        let bytes =
            if choices.one_in(8) { choices.bytes(600).to_vec() } else { damage(choices.pick(&ALL), choices) };
        match choices.below(12) {
            0..9 => read_xfrm(&bytes).for_each(|message| follower.take_event(message, now)),
            9 => follower.take_dump(read_xfrm(&bytes).collect(), now),
            10 => follower.forget_old_keys(now),
            _ => follower.set_kernel_link(INTERFACE_ID, choices.one_in(4).then(|| "taken".into())),
        }
        let config = use_tunnel(&mut follower, now);
        let mut used = outbound(&config).chain(config.inbound.iter().map(|it| &it.sa));
        assert!(used.all(|sa| !stale.contains(&sa.keys)));
    });
}
