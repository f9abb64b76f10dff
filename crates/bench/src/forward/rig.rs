//! The gateway under test, and the addresses around it. Its keys are public: it reaches no network.

use std::net::Ipv4Addr;
use std::ops::Range;

use anyhow::Result;
use lanegate_engine::{Handle, Lane, Layout, Order, Plan};
use lanegate_packet::Pool;
use lanegate_packet::ethernet::Mac;
use lanegate_packet::tunnel::TunnelId;
use lanegate_ports::Queue;
use lanegate_router::{Change, NatConfig, PortConfig, Role, Route};
use lanegate_wireguard::{Device, Entropy, PublicKey, SecretKey};

use super::Case;

pub const GATEWAY_KEY: [u8; 32] = [1; 32];
/// The second peer is where relayed packets go.
pub const PEER_KEYS: [[u8; 32]; 2] = [[2; 32], [3; 32]];
pub const GATEWAY_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
pub const LOAD_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
pub const GATEWAY_OUTSIDE: [u8; 4] = [198, 51, 100, 1];
pub const PEER_OUTSIDE: [u8; 4] = [198, 51, 100, 2];
pub const INSIDE_HOST: [u8; 4] = [10, 1, 0, 2];
/// The first of the addresses behind the peer.
pub const REMOTE_HOSTS: [u8; 4] = [10, 2, 0, 1];
pub const RELAYED_HOST: [u8; 4] = [10, 3, 0, 1];
pub const SERVER: [u8; 4] = [203, 0, 113, 9];
pub const NAT_ADDRESSES: Range<u32> = 0xc633_6440..0xc633_6460;
pub const LISTEN_PORT: u16 = 51_820;
pub const TUNNEL_MTU: usize = 1420;

pub fn public_key(private: &[u8; 32]) -> PublicKey {
    SecretKey::new(private).public_key().expect("the key is not zero")
}

pub struct Gateway {
    pub engine: Lane<Device>,
    control: Handle<Device>,
}

impl Gateway {
    /// The devices are the inside one and the outside one.
    pub fn new(devices: [Queue; 2], pool: &'static Pool) -> Result<Self> {
        let describe = |index, role, address: &str, neighbour: [u8; 4]| -> Result<_> {
            let neighbour = Ipv4Addr::from(neighbour).into();
            let routes =
                (role == Role::Outside).then(|| Route { prefix: Default::default(), via: Some(neighbour) });
            let (addresses, routes) = (vec![address.parse()?], routes.into_iter().collect());
            let config = PortConfig {
                role,
                mtu: 1500,
                vlan: None,
                addresses,
                routes,
                neighbours: vec![(neighbour, Mac(LOAD_MAC))],
            };
            Ok((
                config,
                lanegate_router::Device {
                    index,
                    mac: Mac(GATEWAY_MAC),
                    finishes_checksums: false,
                    kernel_link: None,
                },
            ))
        };
        let ports = vec![
            describe(0, Role::Inside, "10.1.0.1/24", INSIDE_HOST)?,
            describe(1, Role::Outside, "198.51.100.1/24", PEER_OUTSIDE)?,
        ];
        let layout = Layout {
            plan: Plan::default(),
            host: Vec::new(),
            ports,
            devices: devices.map(|it| vec![it]).into(),
            kernel_side: None,
            tunnel_mtu: TUNNEL_MTU,
            pool,
        };
        let (device, transport) =
            Device::new(Entropy::new(|bytes| getrandom::fill(bytes).expect("random bytes")));
        let (control, mut threads) = lanegate_engine::start(device, transport, layout)?;
        let mut engine = threads.lanes.remove(0);
        let behind_peers = ["10.2.0.0/16".parse()?, "10.3.0.0/16".parse()?];
        control.call(move |device, now, orders| {
            device.set_private_key(&SecretKey::new(&GATEWAY_KEY), now.time);
            device.set_up(true, now.time);
            for ((tunnel, key), prefix) in (0..).map(TunnelId).zip(&PEER_KEYS).zip(behind_peers) {
                device.add_peer(tunnel, public_key(key));
                orders.push(Order::Router(Change::Allow(prefix, tunnel)));
            }
            orders.push(Order::Router(Change::ListenPort(LISTEN_PORT)));
        });
        engine.attach();
        Ok(Self { engine, control })
    }

    /// Turns on only what the case needs. A NAT starts empty.
    pub fn configure(&self, case: Case) {
        let addresses = NAT_ADDRESSES.map(|bits| Ipv4Addr::from(bits).into()).collect();
        let nat = NatConfig { port: 1, addresses, ports: 1024..=u16::MAX, forwards: Vec::new() };
        let changes = [
            Change::Nat(None),
            Change::Nat(case.is_nat().then(|| nat.into())),
            Change::Relay(case == Case::Relay),
        ];
        self.control.call(|_, _, orders| orders.extend(changes.map(Order::Router)));
    }
}
