//! A gateway between two ports, under load from independent WireGuard or ESP peers.

pub mod audit;
pub mod columns;
mod features;
pub mod network;
pub mod record;
mod row;
pub mod setup;
pub mod testbed;
pub mod traffic;

use anyhow::{Context, Result, ensure};
use clap::builder::{BoolishValueParser, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use lanegate_engine::{Architecture, MAX_THREADS, ThreadPlan, pin_to_cpus};
use lanegate_packet::ethernet::Mac;

pub use self::features::Feature;
use self::network::{Macs, TUNNEL_ADDRESS};
pub use self::row::{Figures, PERCENTILES};
use self::row::{Fixture, Row};
pub use self::setup::{Case, Driver, Lock, Protocol};
use self::setup::{Setup, Workload};
use self::testbed::{FilledTestbed, LiveTestbed, MemoryTestbed, Testbed, open_devices, programs};
use self::traffic::{RoundInput, Traffic};
use crate::measure::{self, Rounds};
use crate::mix::Mix;

const REMOTE_ACCESS_PEERS: usize = 10_000;

/// Parses a number from 1 to `most`.
pub fn count(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

pub fn architecture() -> impl TypedValueParser<Value = Architecture> {
    let find =
        |name: String| Architecture::NAMES.iter().find(|it| it.0 == name).map(|it| it.1).unwrap_or_default();
    PossibleValuesParser::new(Architecture::NAMES.map(|(name, _)| name)).map(find)
}

fn load(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|load| (0.01..=100.0).contains(load))
        .ok_or("write a multiple of the peak, from 0.01 to 100")
}

fn mac(text: &str) -> Result<Mac, &'static str> {
    text.parse().map_err(|()| "write it like 02:00:00:00:00:01")
}

/// Every combination of the lists is measured, in turns.
#[derive(clap::Parser)]
pub struct Arguments {
    #[arg(long, value_delimiter = ',', default_value = "memory")]
    drivers: Vec<Driver>,
    /// The direction and the role
    #[arg(long, value_delimiter = ',', default_value = "encrypt,decrypt")]
    cases: Vec<Case>,
    /// The tunnels' protocol. ESP needs the driver `memory` or `filled`
    #[arg(long, value_delimiter = ',', default_value = "wireguard")]
    protocols: Vec<Protocol>,
    /// What the gateway has besides, with the drivers `memory`, `filled` and `memif`
    #[arg(long, value_delimiter = ',', default_value = "plain")]
    features: Vec<Feature>,
    /// Sizes of the plain Ethernet frame with its check sequence, `imix`, or a mix like 64x3+1438
    #[arg(long, value_delimiter = ',', default_value = "64,imix,1438")]
    frames: Vec<Mix>,
    /// Each peer has at least one
    #[arg(long, value_delimiter = ',', default_value = "1024", value_parser = count(32_768))]
    flows: Vec<usize>,
    /// Each packet is for one of them at random
    #[arg(long, value_delimiter = ',', default_value = "1", value_parser = count(50_000))]
    peers: Vec<usize>,
    #[arg(long, value_delimiter = ',', default_value = "single", value_parser = architecture())]
    architectures: Vec<Architecture>,
    /// For `workers` and `pipeline`
    #[arg(long, value_delimiter = ',', default_value = "2", value_parser = count(MAX_THREADS))]
    threads: Vec<usize>,
    /// A lock to take for each packet that is encrypted, with the drivers `memory` and `filled`
    #[arg(long, value_delimiter = ',', default_value = "none")]
    locks: Vec<Lock>,
    /// `on` or `off`
    #[arg(long, value_delimiter = ',', default_value = "on", value_parser = BoolishValueParser::new())]
    pinning: Vec<bool>,
    /// For the driver `kernel`: lanegate, wireguard-go, boringtun-cli, gotatun, or linux for the kernel's own. For
    /// `kernel`, `xdp` and `memif`: the absolute path of another build, in a file whose name starts with `lanegate`
    #[arg(long, value_delimiter = ',', default_value = "lanegate")]
    programs: Vec<String>,
    /// Also offer these multiples of the peak, and measure latency, loss and handshakes there
    #[arg(long, value_delimiter = ',', value_parser = load)]
    loads: Vec<f64>,
    /// Also search for the highest rate without loss (RFC 2544)
    #[arg(long)]
    zero_loss: bool,
    /// For `external`: our ends of the gateway's two links. Links of the kernel, which lose all their IPv4
    /// traffic to the load, or DPDK devices
    #[arg(long, num_args = 2, value_names = ["INSIDE", "OUTSIDE"])]
    devices: Vec<String>,
    /// For `external`: the addresses of the gateway's two ports
    #[arg(long, num_args = 2, value_names = ["INSIDE", "OUTSIDE"], value_parser = mac)]
    gateway_macs: Vec<Mac>,
    /// Print how to set an external gateway up for the first of --peers, and measure nothing
    #[arg(long)]
    pub print_setup: bool,
    #[command(flatten)]
    pub rounds: Rounds,
}

/// Every combination of an item of `earlier` with one of `values`, which `set` writes into the item.
fn vary<T: Clone, V: Clone>(earlier: Vec<T>, values: &[V], set: impl Fn(&mut T, V)) -> Vec<T> {
    let with = |mut item: T, value: &V| {
        set(&mut item, value.clone());
        item
    };
    earlier.iter().flat_map(|item| values.iter().map(|value| with(item.clone(), value))).collect()
}

impl Arguments {
    fn tunnel_mtu(&self) -> usize {
        if self.frames.iter().flat_map(Mix::packet_lens).all(|len| len <= 1420) { 1420 } else { 1500 }
    }

    fn combinations(&self) -> Vec<(Setup, Workload)> {
        let setup = Setup { tunnel_mtu: self.tunnel_mtu(), ..Setup::default() };
        let plans_of = |it: Architecture| self.threads.iter().map(move |count| ThreadPlan::new(it, *count));
        let plans: Vec<_> = self.architectures.iter().copied().flat_map(plans_of).collect();
        let mut all =
            vec![(setup, Workload { case: Case::Encrypt, frames: self.frames[0].clone(), flows: 1 })];
        all = vary(all, &self.frames, |(_, workload), frames| workload.frames = frames);
        all = vary(all, &self.cases, |(setup, workload), case| {
            setup.role = case.role();
            workload.case = case;
        });
        all = vary(all, &self.drivers, |(setup, _), driver| setup.driver = driver);
        all = vary(all, &self.programs, |(setup, _), program| {
            setup.program = match setup.driver {
                Driver::Kernel => program,
                Driver::Memif | Driver::Xdp if programs::is_lanegate(&program) => program,
                Driver::External => "external".into(),
                _ => "lanegate".into(),
            }
        });
        all = vary(all, &self.protocols, |(setup, _), protocol| setup.protocol = protocol);
        all = vary(all, &plans, |(setup, _), plan| setup.plan = plan);
        all = vary(all, &self.locks, |(setup, _), lock| setup.lock = lock);
        all = vary(all, &self.pinning, |(setup, _), is_pinned| setup.is_pinned = is_pinned);
        all = vary(all, &self.features, |(setup, _), feature| setup.feature = feature);
        all = vary(all, &self.peers, |(setup, _), peers| setup.peers = peers);
        all = vary(all, &self.flows, |(setup, workload), flows| {
            if workload.case == Case::RemoteAccess {
                (setup.peers, workload.frames) = (REMOTE_ACCESS_PEERS, Mix::imix());
            }
            workload.flows =
                if workload.case == Case::NatMillion { 1_000_000 } else { flows.max(setup.peers) }
        });
        all.iter().enumerate().filter(|(at, it)| !all[..*at].contains(it)).map(|(_, it)| it.clone()).collect()
    }

    fn check(&self, setups: &[Setup]) -> Result<()> {
        let has = |driver: Driver| self.drivers.contains(&driver);
        ensure!(
            !has(Driver::Memory) || (self.loads.is_empty() && !self.zero_loss),
            "`memory` has no clock to offer a rate by; use `--drivers filled`"
        );
        ensure!(
            self.drivers.iter().all(|it| it.is_in_process()) || self.locks == [Lock::None],
            "only `memory` and `filled` have --locks"
        );
        for setup in setups.iter().filter(|it| it.feature != Feature::Plain || it.role == Case::RemoteAccess)
        {
            ensure!(
                setup.driver.is_in_process() || setup.driver == Driver::Memif,
                "only `memory`, `filled` and `memif` have --features and the case `remote-access`"
            );
            ensure!(
                setup.driver.is_in_process() || !matches!(setup.feature, Feature::Ecmp | Feature::RoutedIps),
                "only `memory` and `filled` have the features `ecmp` and `routed-ips`"
            );
            ensure!(
                setup.lock == Lock::None,
                "--locks goes with neither --features nor the case `remote-access`"
            );
        }
        ensure!(
            setups.iter().all(|it| it.protocol == Protocol::Wireguard
                || (it.driver.is_in_process() && it.lock == Lock::None)),
            "only `memory` and `filled` have ESP, and without --locks"
        );
        let is_external = has(Driver::External);
        ensure!(is_external != self.devices.is_empty(), "`--drivers external` and --devices go together");
        ensure!(self.devices.len() == self.gateway_macs.len(), "--devices and --gateway-macs go together");
        ensure!(
            !is_external || setups.len() == 1,
            "an external gateway is measured alone, in one role and with one number of peers"
        );
        Ok(())
    }

    pub fn external_setup(&self) -> String {
        let macs = Macs::default();
        let mut commands = programs::host_commands(["INSIDE", "OUTSIDE"], &macs).replace('\n', "\n# ");
        for mac in macs.load {
            commands = commands.replace(&mac.to_string(), "LOAD_MAC");
        }
        let mtu = self.tunnel_mtu();
        let config = network::wg_config(&Setup { peers: self.peers[0], ..Setup::default() }, "");
        format!(
            "# The tunnel has the address {TUNNEL_ADDRESS} and an MTU of {mtu}. On Linux, also:\n# {commands}\n{config}"
        )
    }

    fn build(&self, setups: Vec<Setup>, cpus: &[usize], folder: &std::path::Path) -> Result<Vec<Fixture>> {
        let socket = folder.join("memif");
        let memif_count = setups.iter().filter(|setup| setup.driver == Driver::Memif).count();
        let names: Vec<_> = (0..2 * memif_count).map(|id| programs::memif(&socket, id, false)).collect();
        let to_open = if names.is_empty() { &self.devices } else { &names };
        let mut devices = open_devices(to_open, setups[0].link_mtu())?.into_iter();
        let fixture = |setup: Setup| {
            let mut macs = Macs::default();
            let first_id = names.len().saturating_sub(devices.len());
            let mut pair =
                || devices.next().zip(devices.next()).map(<[_; 2]>::from).context("two devices were opened");
            let mut testbed: Box<dyn Testbed> = match setup.driver {
                Driver::Memory => Box::new(MemoryTestbed::new(&setup)?),
                Driver::Filled => Box::new(FilledTestbed::new(&setup, cpus, &[])?),
                Driver::Memif => Box::new(programs::on_memif(&setup, pair()?, &socket, first_id, cpus)?),
                Driver::Xdp | Driver::Kernel => Box::new(programs::on_veth(&setup, cpus)?),
                Driver::External => {
                    let pair = pair()?;
                    macs.gateway = self.gateway_macs[..].try_into()?;
                    macs.load = pair.each_ref().map(|it| it.mac);
                    Box::new(LiveTestbed::new(pair, Vec::new(), programs::VETH_WINDOW))
                }
            };
            testbed.set_paused(true);
            let traffic = Traffic::new(&setup, macs);
            Ok(Fixture { setup, testbed, traffic, sends_probes: !self.loads.is_empty() })
        };
        setups.into_iter().map(fixture).collect()
    }
}

/// The first arguments say how to measure. Further ones only add their rows.
pub fn run(all: &[Arguments]) -> Result<Vec<Figures>> {
    run_interleaved(all, |_| Ok(()))
}

/// Like [`run`], but also calls `other` with the CPUs in each round, so that the machine's drift affects both alike.
pub fn run_interleaved(
    all: &[Arguments],
    mut other: impl FnMut(&[usize]) -> Result<()>,
) -> Result<Vec<Figures>> {
    let arguments = &all[0];
    let mut setups: Vec<Setup> = Vec::new();
    let mut rows: Vec<Row> = Vec::new();
    for (setup, workload) in all.iter().flat_map(Arguments::combinations) {
        let known = setups.iter().position(|known| *known == setup);
        rows.push(Row::new(known.unwrap_or(setups.len()), workload, &arguments.loads));
        setups.extend(known.is_none().then_some(setup));
    }
    arguments.check(&setups)?;
    let cpus = measure::allowed_cpus()?;
    let folder = tempfile::tempdir()?;
    let mut input = RoundInput::default();
    let mut fixtures = arguments.build(setups, &cpus, folder.path())?;

    type Step = fn(&mut Row, &mut Fixture, &mut RoundInput) -> Result<()>;
    let mut steps: Vec<Step> = vec![Row::warm_up];
    steps.extend(std::iter::repeat_n::<Step>(Row::run_round, arguments.rounds.rounds.into()));
    steps.extend(arguments.zero_loss.then_some::<Step>(Row::find_zero_loss));
    let progress = measure::progress_bar("forward", steps.len() * rows.len());
    // The rows take turns, so that the machine's drift affects them all alike.
    for step in steps {
        for row in &mut rows {
            let fixture = &mut fixtures[row.fixture];
            let driver = fixture.setup.driver;
            pin_to_cpus(if driver == Driver::Memory { &cpus[cpus.len() - 1..] } else { &cpus[..1] })?;
            fixture.testbed.set_paused(false);
            let stepped = step(row, fixture, &mut input);
            stepped.with_context(|| format!("{} on {}", fixture.setup.program, measure::name(driver)))?;
            fixture.testbed.set_paused(true);
            progress.inc(1);
        }
        other(&cpus)?;
    }
    pin_to_cpus(&cpus)?;

    let figures = |row: &Row| {
        let setup = &fixtures[row.fixture].setup;
        let Workload { case, frames, .. } = &row.workload;
        let alike = || rows.iter().filter(|other| other.workload.frames == *frames);
        let has_same_setup = |other: &&Row| {
            let peers = if *case == Case::RemoteAccess { 1 } else { setup.peers };
            fixtures[other.fixture].setup == Setup { role: Case::Encrypt, peers, ..setup.clone() }
        };
        let decrypt = alike().filter(has_same_setup).find(|other| other.workload.case == Case::Decrypt);
        let is_role = !matches!(case, Case::Encrypt | Case::Decrypt);
        let first = alike().find(|other| other.workload.case == *case).unwrap_or(row);
        row.figures(setup, first, decrypt.filter(|_| is_role))
    };
    Ok(rows.iter().flat_map(figures).collect())
}
