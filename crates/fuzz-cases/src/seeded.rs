//! Runs each fuzz target as an ordinary test, on random bytes from fixed seeds.

use std::panic::catch_unwind;

fn run(case: fn(&[u8]), seeds: u64) {
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; random.usize(..2048)];
        random.fill(&mut bytes);
        assert!(catch_unwind(|| case(&bytes)).is_ok(), "with seed {seed}");
    }
}

macro_rules! seeded {
    ($($target:ident: $seeds:literal,)*) => {$(
        #[test]
        fn $target() {
            run(crate::$target::run, $seeds);
        }
    )*};
}

seeded! {
    cipher: 200,
    config: 1000,
    control: 2000,
    esp: 300,
    fragments: 300,
    handover: 1000,
    nat: 300,
    router: 500,
    tcp: 300,
    tun: 500,
    wireguard: 100,
    xfrm: 300,
}
