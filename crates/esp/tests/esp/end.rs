//! One end of a tunnel: a control plane and one worker.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use etherparse::PacketBuilder;
use lanegate_esp::*;
use lanegate_packet::tunnel::{Context, ControlOutput, ControlPlane, DataPlane, Datagram, Inner, TunnelId};
use lanegate_packet::{DropReason, Now, Path, Pool};
use lanegate_sys::aes_gcm::VectorAesGcm;

pub const TUNNEL: TunnelId = TunnelId(3);
/// Each with the lengths of its two keys.
pub const SUITES: [(Suite, usize, usize); 6] = [
    (Suite::AesGcm, 20, 0),
    (Suite::AesGcm, 36, 0),
    (Suite::ChaCha20Poly1305, 36, 0),
    (Suite::AesCbcHmacSha256, 16, 32),
    (Suite::AesCbcHmacSha256, 24, 32),
    (Suite::AesCbcHmacSha256, 32, 32),
];

/// ipsec-mb is among them if this CPU can run it.
pub fn libraries() -> Vec<GcmLibrary> {
    let loaded = VectorAesGcm::get().inspect_err(|cause| {
        assert!(cause.contains("this CPU"), "CANNOT RUN: {cause}; `make test` installs the library");
        eprintln!("NOT RUN with ipsec-mb, as {cause}");
    });
    loaded.ok().map(|it| GcmLibrary::checked(it).unwrap()).into_iter().chain([GcmLibrary::Ring]).collect()
}

pub fn material(spi: u32, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(u64::from(spi) << 8 | len as u64);
    (0..len).map(|_| random.u8(..)).collect()
}

pub fn far_path() -> Path {
    Path { via: IN_UDP, ..Path::to(([192, 0, 2, 2], 4500).into()) }
}

pub fn sa_of_suite(spi: u32, (suite, key_len, mac_len): (Suite, usize, usize)) -> Sa {
    Sa::new(spi, Keys::new(suite, &material(spi, key_len), &material(!spi, mac_len)).unwrap(), far_path())
}

pub fn sa(spi: u32) -> Sa {
    sa_of_suite(spi, SUITES[0])
}

pub fn selector(source: &str, destination: &str) -> Selector {
    Selector::between(source.parse().unwrap(), destination.parse().unwrap())
}

/// A tunnel for all packets of both IP versions.
pub fn config(inbound: &[Sa], outbound: &Sa) -> TunnelConfig {
    let all = ["0.0.0.0/0", "::/0"].map(|all| selector(all, all));
    let inbound =
        inbound.iter().map(|sa| InboundSa { sa: sa.clone(), selectors: all.map(|it| (it, true)).into() });
    TunnelConfig {
        inbound: inbound.collect(),
        outbound: all.map(|it| (it, Action::Protect(outbound.clone()))).into(),
    }
}

pub fn udp(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    let ([from, to], mut packet): ([SocketAddr; 2], _) =
        ([from, to].map(|it| it.parse().unwrap()), Vec::new());
    let ip = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!(),
    };
    ip.udp(from.port(), to.port()).write(&mut packet, payload).unwrap();
    packet
}

pub fn numbered(number: u64) -> Vec<u8> {
    udp("10.1.0.2:1", "10.2.0.2:2", &number.to_be_bytes())
}

pub struct End {
    pub control: EspControl,
    data: EspData,
    pub context: Context,
    /// The outer traffic class of what is received, and of the last datagram sent.
    pub class: u8,
    pub heard_on: Path,
    /// Of the last packet received.
    pub ecn: u8,
}

impl End {
    pub fn down(library: GcmLibrary, config: TunnelConfig) -> Self {
        thread_local!(static POOL: &'static Pool = Pool::new());
        let (control, data) = EspControl::new(library, fastrand::fill);
        let context = Context::new(POOL.with(|pool| pool.allocator()));
        let mut end = Self { control, data, context, class: 0, heard_on: far_path(), ecn: 0 };
        end.set(config);
        end
    }

    pub fn with(library: GcmLibrary, config: TunnelConfig) -> Self {
        let mut end = Self::down(library, config);
        end.control.set_up(true, end.now());
        end
    }

    pub fn new(config: TunnelConfig) -> Self {
        Self::with(GcmLibrary::Ring, config)
    }

    /// An end that sends under the SA, and one that receives under it.
    pub fn pair(sa: &Sa) -> [Self; 2] {
        [(); 2].map(|()| Self::new(config(std::slice::from_ref(sa), sa)))
    }

    pub fn now(&self) -> Now {
        Now { time: self.context.now, wall: Duration::from_nanos(self.context.now.0) }
    }

    pub fn wait(&mut self, seconds: u64) {
        self.context.now = self.context.now + Duration::from_secs(seconds);
        self.control.on_deadline(self.now());
    }

    pub fn set(&mut self, config: TunnelConfig) {
        self.control.set_tunnel(TUNNEL, config, self.now());
    }

    /// Makes it as if every SA had carried the packets up to this number.
    pub fn skip_to(&mut self, sequence: u64) {
        let mut state = self.control.export();
        for sa in &mut state.sas {
            (sa.last_sent, sa.window.highest, sa.window.words) =
                (sequence, sequence, vec![u64::MAX >> (63 - sequence % 64)]);
        }
        self.control.import(&state, true, self.now()).unwrap();
    }

    fn obey(&mut self) {
        for output in std::mem::take(self.control.outputs()) {
            let ControlOutput::Command(command) = output else { unreachable!() };
            self.data.apply(command);
        }
    }

    pub fn send(&mut self, packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
        self.obey();
        let inner = |bytes: &Vec<u8>| Inner {
            frame: self.context.allocator.copy(bytes).unwrap(),
            tunnel: TUNNEL,
            ecn: 0,
        };
        let (mut packets, mut batch, mut datagrams) =
            (packets.iter().map(inner).collect(), Default::default(), Vec::new());
        self.data.assign_nonces(&mut packets, 1400, &mut batch, &mut self.context);
        EspData::encrypt(&mut (), &mut batch);
        EspData::emit(&mut batch, &mut datagrams);
        self.context.sink.flush();
        self.class = datagrams.last().map_or(self.class, |datagram| datagram.class);
        datagrams.iter().map(|datagram| datagram.frame.to_vec()).collect()
    }

    /// `meanwhile` runs between decryption and the replay check, as another thread might in a pipeline.
    pub fn receive_while(
        &mut self,
        messages: &[Vec<u8>],
        meanwhile: impl FnOnce(&mut EspControl),
    ) -> Vec<Vec<u8>> {
        self.obey();
        let (mut datagrams, mut batch, mut packets) = (Vec::new(), Default::default(), Vec::new());
        self.data.release_early_datagrams(&mut datagrams, &mut self.context);
        for bytes in messages {
            datagrams.push(Datagram {
                frame: self.context.allocator.copy(bytes).unwrap(),
                path: self.heard_on,
                class: self.class,
            });
        }
        self.data.look_up_keys(&mut datagrams, &mut batch, &mut self.context);
        EspData::decrypt(&mut (), &mut batch);
        meanwhile(&mut self.control);
        self.data.check_replay(&mut batch, &mut packets, &mut self.context);
        self.context.sink.flush();
        self.ecn = packets.last().map_or(self.ecn, |packet| packet.ecn);
        packets
            .iter()
            .inspect(|it| assert_eq!(it.tunnel, TUNNEL))
            .map(|packet| packet.frame.to_vec())
            .collect()
    }

    pub fn receive(&mut self, messages: &[Vec<u8>]) -> Vec<Vec<u8>> {
        self.receive_while(messages, |_| ())
    }

    pub fn notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.data.punted().events)
    }

    /// Since the last call.
    pub fn drops(&mut self) -> Vec<(DropReason, u64)> {
        std::mem::take(&mut self.context.sink.drops).iter().collect()
    }
}
