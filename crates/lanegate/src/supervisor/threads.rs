//! How many packet threads there are, in which architecture, and where they run.

use anyhow::{Result, bail};
use lanegate_engine::{Architecture, ThreadPlan};

use crate::config::{Interface, values};

/// By default we take half of the CPUs and no more than this: the kernel and the host's programs need some.
const MAX_DEFAULT_THREADS: usize = 8;
/// `workers` needs this many peers for each thread. With fewer, RSS would leave some threads without a peer.
const PEERS_PER_THREAD: usize = 4;

/// The facts about the machine that the choice depends on.
pub struct Machine {
    allowed: Vec<usize>,
    /// How many CPUs' worth of time we may use. In a container this may be less than the allowed CPUs.
    quota: usize,
    /// That of the first port that has one.
    pub numa_node: Option<usize>,
    /// The allowed CPUs of the ports' NUMA node, if that leaves any out.
    near: Option<Vec<usize>>,
    /// The most receive queues that a port has, or can have.
    queues: usize,
}

pub struct Choice {
    pub plan: ThreadPlan,
    pub cpu_sets: Vec<Vec<usize>>,
    pub summary: String,
    pub warning: Option<String>,
}

fn list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

impl Machine {
    pub fn detect(numa_node: Option<usize>, queues: usize) -> Result<Self> {
        let allowed = lanegate_ports::pci::allowed_cpus();
        let near = numa_node.and_then(|node| {
            let list =
                std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?;
            let near: Vec<_> =
                values::cpus(list.trim()).ok()?.into_iter().filter(|it| allowed.contains(it)).collect();
            (1..allowed.len()).contains(&near.len()).then_some(near)
        });
        Ok(Self { quota: std::thread::available_parallelism()?.get(), allowed, numa_node, near, queues })
    }

    fn threads(&self, interface: &Interface) -> usize {
        let usable = self.near.as_ref().unwrap_or(&self.allowed).len().min(self.quota);
        // If the file names an architecture, the default is at least two threads. `single` uses one regardless.
        let fewest = if interface.architecture.is_some() { 2 } else { 1 };
        let named = interface.threads.or((!interface.cpus.is_empty()).then_some(interface.cpus.len()));
        named.unwrap_or((usable / 2).clamp(fewest, MAX_DEFAULT_THREADS))
    }

    /// A value for `CPUs`: the last that are near the ports, as the kernel favours the first for its own work.
    pub fn cpus_for(&self, threads: usize) -> Option<String> {
        let usable = self.near.as_ref().unwrap_or(&self.allowed);
        Some(list(&usable[usable.len().checked_sub(threads)?..]))
    }

    pub fn choose(&self, interface: &Interface, peers: usize) -> Result<Choice> {
        if let Some(cpu) = interface.cpus.iter().find(|cpu| !self.allowed.contains(cpu)) {
            bail!(
                "CPUs names CPU {cpu}, on which this process may not run; see Cpus_allowed_list in /proc/self/status"
            );
        }
        let threads = self.threads(interface);
        let (architecture, reason) = match interface.architecture {
            Some(architecture) => (architecture, ""),
            None if threads == 1 => (Architecture::Single, " (chosen for one thread)"),
            None if self.queues < threads => (Architecture::Pipeline, " (chosen for few receive queues)"),
            None if peers < PEERS_PER_THREAD * threads => (Architecture::Pipeline, " (chosen for few peers)"),
            None => (Architecture::Workers, " (chosen for many peers and queues)"),
        };
        let plan = ThreadPlan::new(architecture, threads);
        let pinned: Vec<_> = interface.cpus.iter().copied().take(plan.threads()).collect();
        let (cpu_sets, placement) = match &self.near {
            _ if !pinned.is_empty() => {
                (pinned.iter().map(|cpu| vec![*cpu]).collect(), format!("pinned to CPU {}", list(&pinned)))
            }
            Some(near) => (vec![near.clone()], "on the ports' NUMA node".into()),
            None => (Vec::new(), "not pinned".into()),
        };
        let is_far = |near: &&Vec<usize>| pinned.iter().any(|cpu| !near.contains(cpu));
        let warning = self.near.as_ref().filter(is_far).map(|near| {
            format!(
                "CPUs names some that are far from the ports, which is slower; the near ones are {}",
                list(near)
            )
        });
        let count = format!("{} packet thread{}", plan.threads(), if plan.threads() == 1 { "" } else { "s" });
        let summary = format!("architecture {}{reason}: {count}, {placement}", architecture.name());
        Ok(Choice { plan, cpu_sets, summary, warning })
    }
}

#[cfg(test)]
mod tests {
    use Architecture::*;

    use super::*;

    fn machine(cpus: usize, queues: usize) -> Machine {
        Machine { allowed: (0..cpus).collect(), quota: cpus, numa_node: None, near: None, queues }
    }

    #[test]
    fn auto_follows_the_cpus_the_queues_and_the_peers() {
        for (cpus, queues, peers, expected) in [
            (2, 64, 1000, ThreadPlan::new(Single, 1)),
            (8, 64, 16, ThreadPlan::new(Workers, 4)),
            (8, 64, 15, ThreadPlan::new(Pipeline, 4)),
            (8, 3, 1000, ThreadPlan::new(Pipeline, 4)),
            (128, 64, 1, ThreadPlan::new(Pipeline, 8)),
        ] {
            assert_eq!(machine(cpus, queues).choose(&Interface::default(), peers).unwrap().plan, expected);
        }
        let container = Machine { quota: 1, ..machine(64, 64) };
        assert_eq!(container.choose(&Interface::default(), 1000).unwrap().plan.threads(), 1);
    }

    #[test]
    fn threads_stay_near_the_ports_unless_told_otherwise() {
        let machine = Machine { near: Some(vec![4, 5, 6, 7]), ..machine(8, 8) };
        let chosen = machine.choose(&Interface::default(), 1).unwrap();
        assert_eq!(
            (chosen.plan.threads(), chosen.cpu_sets, chosen.warning),
            (2, vec![vec![4, 5, 6, 7]], None)
        );
        let told = machine.choose(&Interface { cpus: [3, 4].into(), ..Interface::default() }, 1).unwrap();
        assert_eq!(told.cpu_sets, [[3], [4]]);
        assert!(told.warning.unwrap().ends_with("4,5,6,7"));
    }
}
