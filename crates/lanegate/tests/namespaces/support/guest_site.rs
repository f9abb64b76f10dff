//! The usual layout, with a guest as the gateway. Its file `/wg0.conf` has two DPDK ports.
//!
//! ```text
//! host ─────────── lan  guest  wan ─────────────── remote, with wireguard-go
//! 10.1.0.2    10.1.0.1  10.9.0.1  198.51.100.1    198.51.100.2, and 10.9.0.2 in the tunnel
//! fd01::2      fd01::1  fd09::1   2001:db8::1     2001:db8::2,  and fd09::2
//! ```

use crate::support::guest::{Guest, Machine, Nic};
use crate::support::lab::{Host, Keys, Lab, eventually};

const FILE_LEN: usize = 2 << 20;
const FLOWS: usize = 40;
pub const UP: &str = "lanegate up /wg0.conf";

pub struct GuestSite {
    pub host: Host,
    pub remote: Host,
    remote_link: String,
    pub guest: Guest,
    /// The inside port, the outside port, and a NIC that is not in the file.
    pub nics: [Nic; 3],
    pub has_iommu: bool,
    _lab: Lab,
}

impl GuestSite {
    pub fn boot(nics: [Nic; 3], machine: Machine) -> Self {
        if !cfg!(feature = "dpdk") {
            panic!("CANNOT RUN: this test needs --features dpdk");
        }
        let lab = Lab::new();
        let [host, gateway, remote] = ["host", "gateway", "remote"].map(|name| lab.host(name));
        gateway.connect("lan", &host, "eth0");
        gateway.connect("wan", &remote, "eth0");
        gateway.connect("spare", &remote, "eth1");
        host.add_addresses("eth0", &["10.1.0.2/24", "fd01::2/64"]);
        host.sh("ip route add default via 10.1.0.1; ip route add default via fd01::1");
        remote.add_addresses("eth0", &["198.51.100.2/24", "2001:db8::2/64"]);

        let (remote_link, ours, theirs) = (lab.link("r"), Keys::new(), Keys::new());
        let remote_config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51821\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.0/24, fd09::/64, 10.1.0.0/24, fd01::/64\n",
            theirs.private, ours.public
        );
        lab.wireguard_go(&remote, &remote_link, &remote_config, &["10.9.0.2/24", "fd09::2/64"]);
        remote.sh(&format!("for net in 10.1.0.0/24 fd01::/64; do ip route add $net dev {remote_link}; done"));

        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = 51820\nAddress = 10.9.0.1/24, fd09::1/64\n\
             [Port]\nName = lan\nDriver = dpdk\nDevice = {}\nAddress = 10.1.0.1/24, fd01::1/64\n\
             [Port]\nName = wan\nDriver = dpdk\nDevice = {}\nAddress = 198.51.100.1/24, 2001:db8::1/64\n\
             Gateway = 198.51.100.2, 2001:db8::2\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = 10.9.0.2/32, fd09::2/128\nEndpoint = 198.51.100.2:51821\n",
            ours.private,
            nics[0].address(),
            nics[1].address(),
            theirs.public
        );
        lab.write("wg0.conf", config);
        let machine = Machine { nics: &nics, files: &["wg0.conf"], has_lanegate: true, ..machine };
        let has_iommu = machine.has_iommu;
        let guest = Guest::boot(&lab, &gateway, &machine);
        Self { host, remote, remote_link, guest, nics, has_iommu, _lab: lab }
    }

    /// Gives the links the ports' addresses, and makes them the file's ports.
    pub fn use_xdp(&self, lan: &str, wan: &str) {
        self.guest.sh(&format!(
            "ip link set {lan} up; ip address add 10.1.0.1/24 dev {lan}; ip address add fd01::1/64 dev {lan} nodad
             ip link set {wan} up; ip address add 198.51.100.1/24 dev {wan}; ip route add default via 198.51.100.2
             sed -i '/^.Port/,/^Gateway/d' wg0.conf
             printf '[Port]\\nDriver = xdp\\nDevice = %s\\n' {lan} {wan} >> wg0.conf"
        ));
    }

    /// Runs the indented commands in what `up` or `check --host` has printed.
    pub fn follow(&self, advice: &str) {
        let commands: Vec<_> = advice.lines().filter(|line| line.starts_with("    ")).collect();
        self.guest.sh(&commands.join("\n"));
    }

    pub fn assert_carries_traffic(&self, outside: &str) {
        let Self { host, remote, remote_link, .. } = self;
        for [near, gateway, far] in [["10.1.0.2", "10.9.0.1", "10.9.0.2"], ["fd01::2", "fd09::1", "fd09::2"]]
        {
            host.ping(far);
            remote.ping(near);
            remote.ping(gateway);
            assert_eq!(host.exchange_file(remote, far, FILE_LEN).to_string(), near);
        }
        // Many flows reach every receive queue of the inside NIC.
        let arrived = remote.count_arrivals(remote_link, "udp dport 9");
        (0..FLOWS).for_each(|_| _ = host.udp("0.0.0.0:0").send_to(b"", "10.9.0.2:9").unwrap());
        eventually("every flow arrives", || arrived() == FLOWS);
        let endpoint = remote.sh(&format!("wg show {remote_link} endpoints | cut -f2"));
        assert_eq!(endpoint, format!("{outside}:51820"));
    }
}
