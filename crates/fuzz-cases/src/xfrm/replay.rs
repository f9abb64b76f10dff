//! What the follower makes of the recorded messages. The SPIs and settings are those that `swanctl --list-sas` showed.

use lanegate_esp::{IN_UDP, NATIVE, Usage};
use lanegate_router::Listener;

use super::*;

/// Inbound and outbound, at first and after each rekey.
const SPIS: [[u32; 2]; 3] =
    [[0xc56d_6990, 0xcb9f_3556], [0xc6e8_5a32, 0xc04f_ebb0], [0xc79d_dd82, 0xc67b_fa71]];

fn config(follower: &Follower) -> TunnelConfig {
    follower.view(INTERFACE_ID).unwrap().config()
}

/// The tunnel's configuration after each message.
fn play(follower: &mut Follower, recordings: &[&[u8]]) -> Vec<TunnelConfig> {
    let take = |message| {
        follower.take_event(message, Time::default());
        config(follower)
    };
    read_xfrm(&recordings.concat()).map(take).collect()
}

/// Inbound and outbound, each in ascending order.
fn spis(config: &TunnelConfig) -> [Vec<u32>; 2] {
    let [inbound, outbound]: [std::collections::BTreeSet<_>; 2] =
        [config.inbound.iter().map(|it| it.sa.spi).collect(), outbound(config).map(|sa| sa.spi).collect()];
    [inbound, outbound].map(Vec::from_iter)
}

fn stale_spis(follower: &Follower) -> Vec<u32> {
    follower.view(INTERFACE_ID).unwrap().stale_sas().map(|it| it.sa.address.spi).collect()
}

fn only([inbound, outbound]: [u32; 2]) -> [Vec<u32>; 2] {
    [vec![inbound], vec![outbound]]
}

fn waits_for_sas(config: &TunnelConfig) -> bool {
    config.inbound.is_empty()
        && matches!(config.outbound[..], [(_, Action::Acquire(_)), (_, Action::Acquire(_))])
}

#[test]
fn a_trap_waits_for_its_sas_and_returns_when_they_are_gone() {
    let mut follower = started_with(&[]);
    assert!(waits_for_sas(play(&mut follower, &[TRAP]).last().unwrap()));
    let config = play(&mut follower, &[ESTABLISHED]).pop().unwrap();
    assert_eq!(spis(&config), only(SPIS[0]));
    let mut selectors: Vec<_> = config.outbound.iter().map(|(selector, _)| selector.to_string()).collect();
    selectors.extend(config.inbound[0].selectors.iter().map(|(it, may_pass)| format!("{it}: {may_pass}")));
    selectors.sort();
    let expected = "10.1.0.0/16 to 10.50.0.0/16; 10.50.0.0/16 to 10.1.0.0/16: true; fd01::/48 to fd50::/48; \
                    fd50::/48 to fd01::/48: true";
    assert_eq!(selectors.join("; "), expected);
    let Sa { keys, path, has_esn, checks_replay, hard_limit, .. } = &config.inbound[0].sa;
    assert_eq!(
        (&*keys.name(), *has_esn, *checks_replay, *hard_limit),
        ("AES-128-GCM", true, true, Usage::UNLIMITED)
    );
    assert_eq!([path.local.ip(), path.remote.ip()].map(|it| it.to_string()), ["198.51.100.1", "192.0.2.2"]);
    assert!(path.via == NATIVE && outbound(&config).all(|sa| sa.path == *path));
    assert!(waits_for_sas(play(&mut follower, &[OUR_REKEY, THEIR_REKEY, MOBIKE, CLOSED]).last().unwrap()));
}

#[test]
fn a_rekey_receives_under_the_new_key_before_it_sends_under_it_and_never_lacks_an_sa() {
    let mut follower = started_with(TRAP);
    play(&mut follower, &[ESTABLISHED]);
    for (rekey, [old, new]) in [(OUR_REKEY, [SPIS[0], SPIS[1]]), (THEIR_REKEY, [SPIS[1], SPIS[2]])] {
        let configs = play(&mut follower, &[rekey]);
        assert!(configs.iter().all(|config| outbound(config).count() == 2));
        let mut steps: Vec<_> = configs.iter().map(spis).collect();
        steps.dedup();
        let both = |at: usize| vec![old[at].min(new[at]), old[at].max(new[at])];
        assert_eq!(steps, [[both(0), vec![old[1]]], [both(0), both(1)], [both(0), vec![new[1]]], only(new)]);
    }
}

#[test]
fn a_new_address_keeps_the_keys_although_they_have_been_used() {
    let mut follower = started_with(TRAP);
    let before = play(&mut follower, &[ESTABLISHED, OUR_REKEY, THEIR_REKEY]).pop().unwrap();
    let after = play(&mut follower, &[MOBIKE]).pop().unwrap();
    assert_eq!(spis(&after), only(SPIS[2]));
    for (old, new) in outbound(&before).zip(outbound(&after)) {
        assert_eq!((old.keys.id(), &*new.path.remote.ip().to_string()), (new.keys.id(), "192.0.2.3"));
    }
}

#[test]
fn sas_that_are_there_at_the_start_are_only_replaced() {
    // The kernel has counted packets for the first, and not for the second.
    for dump in [DUMP, ESTABLISHED] {
        let mut follower = started_with(dump);
        assert_eq!(
            (spis(&config(&follower)), stale_spis(&follower)),
            (Default::default(), vec![SPIS[0][1]; 2])
        );
        assert!(follower.view(INTERFACE_ID).unwrap().explain().contains("from before this gateway"));
        assert_eq!(spis(play(&mut follower, &[OUR_REKEY]).last().unwrap()), only(SPIS[1]));
        assert!(stale_spis(&follower).is_empty());
    }
}

#[test]
fn a_new_sa_that_has_counts_is_stale() {
    // So a start in the middle of an address change finds it: the dump lacks it, and then an event brings it back.
    let mut follower = started_with(TRAP);
    let config = play(&mut follower, &[DUMP]).pop().unwrap();
    assert_eq!((spis(&config), stale_spis(&follower)), (Default::default(), vec![SPIS[0][1]; 2]));
}

#[test]
fn a_dump_after_lost_events_and_a_successor_keep_the_fresh_keys() {
    let (mut follower, mut successor) = (started_with(TRAP), Follower::default());
    let before = play(&mut follower, &[ESTABLISHED, FLUSH]).pop().unwrap();
    successor.add_tunnel(INTERFACE_ID, true);
    successor.import_keys(&follower.export_keys(), Time::default());
    for mut follower in [follower, successor] {
        assert!(follower.needs_dump);
        follower.take_dump(read_xfrm(DUMP).collect(), Time::default());
        assert_eq!((config(&follower), follower.needs_dump), (before.clone(), false));
        assert_eq!(follower.fresh_sa(before.inbound[0].sa.keys.id()).unwrap().address.spi, SPIS[0][0]);
    }
}

#[test]
fn keys_that_an_xfrm_interface_could_have_used_are_not_used_again() {
    let mut follower = started_with(TRAP);
    play(&mut follower, &[ESTABLISHED]);
    for link in [Some("taken".into()), None] {
        follower.set_kernel_link(INTERFACE_ID, link);
        assert!(spis(&config(&follower)).concat().is_empty());
    }
    assert_eq!(stale_spis(&follower), [SPIS[0][1]; 2]);
}

#[test]
fn cbc_in_udp_in_ipv6_has_its_ports_and_limits() {
    let config = play(&mut started_with(&[]), &[CBC_IN_UDP_IN_IPV6]).pop().unwrap();
    assert_eq!(spis(&config), only([0xc932_0096, 0xc4c0_26fc]));
    let Sa { keys, path, has_esn, hard_limit, .. } = outbound(&config).next().unwrap();
    assert_eq!(
        (&*keys.name(), *has_esn, hard_limit.bytes),
        ("AES-256-CBC with HMAC-SHA-256", false, 2_000_000)
    );
    assert_eq!((path.via, &*path.socket_address().to_string()), (IN_UDP, "[2001:db8:2::2]:4500"));
}

#[test]
fn another_suite_and_hidden_keys_are_refused_by_name() {
    // This is the outbound key of `ESTABLISHED`, which a kernel under lockdown would have sent as zeros.
    let (mut hidden, start_of_key) = (ESTABLISHED.to_vec(), [0xef, 0x92, 0x41, 0xa6]);
    let at = hidden.windows(4).position(|it| it == start_of_key).unwrap();
    hidden[at..][..20].fill(0);
    for (recording, words) in
        [(SHA1, "cbc(aes) with 128 bits of key material, and hmac(sha1)"), (&hidden, "lockdown")]
    {
        let mut follower = started_with(&[]);
        let config = play(&mut follower, &[recording]).pop().unwrap();
        assert!(matches!(config.outbound[..], [(_, Action::Discard), (_, Action::Discard)]));
        assert!(follower.view(INTERFACE_ID).unwrap().explain().contains(words));
    }
}

#[test]
fn the_kernels_own_sas_stay_the_kernels() {
    let mut follower = started_with(&[]);
    assert_eq!(play(&mut follower, &[OF_HOST]).pop().unwrap(), TunnelConfig::default());
    let listeners = follower.update_listeners();
    assert_eq!(listeners.table, [Listener::Ip(50), Listener::Udp(4500)]);
    assert!(listeners.numbers_of_host.contains(&0xc6ae_2608));
}
