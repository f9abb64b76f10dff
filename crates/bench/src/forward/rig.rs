//! The gateway under test, and the addresses around it. Its keys are public: it reaches no network.

use std::net::Ipv4Addr;

use anyhow::Result;
use lanegate_engine::{EthernetPort, Handle, Layout, Order, Single};
use lanegate_packet::Pool;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use lanegate_ports::Port;
use lanegate_router::{Change, PortConfig, Role};
use lanegate_wireguard::{Device, Entropy, PublicKey, SecretKey};

pub const GATEWAY_KEY: [u8; 32] = [1; 32];
pub const PEER_KEY: [u8; 32] = [2; 32];
pub const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const LOAD_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const GATEWAY_OUTSIDE: [u8; 4] = [198, 51, 100, 1];
pub const PEER_OUTSIDE: [u8; 4] = [198, 51, 100, 2];
pub const INSIDE_HOST: [u8; 4] = [10, 1, 0, 2];
/// The first of the addresses behind the peer.
pub const REMOTE_HOSTS: [u8; 4] = [10, 2, 0, 1];
pub const LISTEN_PORT: u16 = 51_820;
pub const TUNNEL_MTU: usize = 1420;

pub fn public_key(private: &[u8; 32]) -> PublicKey {
    SecretKey::new(private).public_key().expect("the key is not zero")
}

pub struct Gateway {
    pub engine: Single<Device>,
    _control: Handle<Device>,
}

impl Gateway {
    pub fn new([inside, outside]: [Box<dyn Port>; 2], pool: &'static Pool) -> Result<Self> {
        let describe = |port, role, address: &str, neighbour: [u8; 4]| -> Result<EthernetPort> {
            let neighbours = vec![(Ipv4Addr::from(neighbour).into(), Mac(LOAD_MAC))];
            let config = PortConfig {
                role,
                mtu: 1500,
                addresses: vec![address.parse()?],
                routes: Vec::new(),
                neighbours,
            };
            Ok(EthernetPort {
                port,
                config,
                device: lanegate_router::Device { mac: Mac(GATEWAY_MAC), finishes_checksums: false },
            })
        };
        let ports = vec![
            describe(inside, Role::Inside, "10.1.0.1/24", INSIDE_HOST)?,
            describe(outside, Role::Outside, "198.51.100.1/24", PEER_OUTSIDE)?,
        ];
        let (device, transport) =
            Device::new(Entropy::new(|bytes| getrandom::fill(bytes).expect("random bytes")));
        let (control, mut engine) = lanegate_engine::start(
            device,
            transport,
            Layout { host: None, ports, tunnel_mtu: TUNNEL_MTU, pool },
        )?;
        let behind_peer = "10.2.0.0/16".parse()?;
        control.call(move |device, now, orders| {
            device.set_private_key(&SecretKey::new(&GATEWAY_KEY), now.time);
            device.set_up(true, now.time);
            device.add_peer(TunnelId(0), public_key(&PEER_KEY));
            orders.extend(
                [Change::ListenPort(LISTEN_PORT), Change::Allow(behind_peer, TunnelId(0))].map(Order::Router),
            );
        });
        engine.attach();
        Ok(Self { engine, _control: control })
    }
}
