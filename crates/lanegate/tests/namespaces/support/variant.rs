//! The drivers and the architectures that a gateway is tested on.

use crate::support::lab::Host;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Kernel,
    Dpdk,
    Xdp,
}

#[derive(Clone, Copy)]
pub struct Variant {
    pub driver: Driver,
    pub architecture: &'static str,
    pub threads: usize,
}

/// A test that names only a driver runs on one thread, unless `TEST_THREADS=workers:3` or the like says otherwise.
impl From<Driver> for Variant {
    fn from(driver: Driver) -> Self {
        let chosen = std::env::var("TEST_THREADS").unwrap_or("single:1".into()).leak();
        let (architecture, threads) = chosen.split_once(':').expect("TEST_THREADS is like workers:3");
        Self { driver, architecture, threads: threads.parse().unwrap() }
    }
}

/// Makes a test for each driver under each architecture, from each function that takes a [`Variant`]. There
/// are more threads than a small machine has cores.
macro_rules! on_each_variant {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::support::variant::on_each_variant!(@driver $test, kernel, Kernel, any());
            $crate::support::variant::on_each_variant!(@driver $test, dpdk, Dpdk, not(feature = "dpdk"));
            $crate::support::variant::on_each_variant!(@driver $test, xdp, Xdp, any());
        }
    )*};
    (@driver $test:ident, $name:ident, $driver:ident, $lacking:meta) => {
        mod $name {
            $crate::support::variant::on_each_variant!(@test $test, $driver, $lacking, single, 1);
            $crate::support::variant::on_each_variant!(@test $test, $driver, $lacking, workers, 3);
            $crate::support::variant::on_each_variant!(@test $test, $driver, $lacking, pipeline, 4);
        }
    };
    (@test $test:ident, $driver:ident, $lacking:meta, $architecture:ident, $threads:literal) => {
        #[test]
        #[cfg_attr($lacking, ignore = "NOT RUN: needs --features dpdk")]
        fn $architecture() {
            let (driver, architecture) = ($crate::support::variant::Driver::$driver, stringify!($architecture));
            super::super::$test($crate::support::variant::Variant { driver, architecture, threads: $threads });
        }
    };
}
pub(crate) use on_each_variant;

/// As [`on_each_variant`], with each driver and each architecture only once.
macro_rules! on_each_driver {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            mod kernel { $crate::support::variant::on_each_variant!(@test $test, Kernel, any(), workers, 3); }
            mod dpdk { $crate::support::variant::on_each_variant!(@test $test, Dpdk, not(feature = "dpdk"), single, 1); }
            mod xdp { $crate::support::variant::on_each_variant!(@test $test, Xdp, any(), pipeline, 4); }
        }
    )*};
}
pub(crate) use on_each_driver;

impl Variant {
    /// The `[Interface]` lines that choose this architecture and thread count.
    pub fn lines(self) -> String {
        format!("Architecture = {}\nThreads = {}\n", self.architecture, self.threads)
    }

    /// Joins the gateway's link `name` to `eth0` of `far`. Returns the `[Port]` section for it, if any.
    pub fn attach(
        self,
        gateway: &Host,
        name: &str,
        addresses: &[&str],
        routers: &[&str],
        far: &Host,
    ) -> String {
        // The far host spreads its flows over the queues. One link has more queues than there are workers, one fewer.
        let queues = format!("numtxqueues {0} numrxqueues {0}", if name == "wan" { 4 } else { 2 });
        gateway.sh(&format!(
            "ip link add {name} up {queues} type veth peer name eth0 {queues} netns {}",
            far.namespace
        ));
        far.sh("ip link set eth0 up");
        if self.driver == Driver::Dpdk {
            return attach_af_packet(gateway, name, addresses, routers, far);
        }
        gateway.add_addresses(name, addresses);
        routers.iter().for_each(|router| drop(gateway.sh(&format!("ip route add default via {router}"))));
        if self.driver == Driver::Xdp {
            // The kernel does not forward, so what crosses has bypassed it.
            return format!("[Port]\nDriver = xdp\nDevice = {name}\n");
        }
        gateway.forward();
        String::new()
    }

    /// As [`Self::attach`], but on every driver the gateway's kernel has the link `name` once the gateway is up, and
    /// the far host's link is `far_link`.
    pub fn attach_mirrored(
        self,
        gateway: &Host,
        name: &str,
        address: &str,
        far: &Host,
        far_link: &str,
    ) -> String {
        let section = if self.driver == Driver::Dpdk {
            let nic = format!("{name}-nic");
            self.attach(gateway, &nic, &[], &[], far);
            format!(
                "[Interface]\nPostUp = ip address add {address} dev {name}\n\
                 [Port]\nDriver = dpdk\nDevice = net_af_packet_{name},iface={nic}\nHostLink = {name}\n"
            )
        } else {
            self.attach(gateway, name, &[address], &[], far)
        };
        far.sh(&format!("ip link set eth0 down; ip link set eth0 name {far_link} up"));
        section
    }
}

fn attach_af_packet(gateway: &Host, name: &str, addresses: &[&str], routers: &[&str], far: &Host) -> String {
    // The gateway's kernel must neither send nor answer on this link. Offloads go, so that packets are as on a wire.
    gateway.sh(&format!("echo 1 > /proc/sys/net/ipv6/conf/{name}/disable_ipv6"));
    gateway.sh(&format!("nft 'add table netdev {name}; add chain netdev {name} deaf {{ type filter hook ingress device {name} priority 0; policy drop; }}'"));
    far.sh("ethtool -K eth0 tx off tso off gso off");
    let (addresses, routers) = (addresses.join(", "), routers.join(", "));
    format!(
        "[Port]\nName = {name}\nDriver = dpdk\nDevice = net_af_packet_{name},iface={name}\nAddress = {addresses}\nGateway = {routers}\n"
    )
}
