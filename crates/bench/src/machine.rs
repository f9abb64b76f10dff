//! Describes the machine that a run was measured on. It is part of the results' format.

use anyhow::Result;
use lanegate_aead::Kernel;
use serde::{Deserialize, Serialize};

use crate::measure;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub cpus: usize,
    /// The clock as the kernel reports it. A CPU that boosts runs faster.
    pub gigahertz: f64,
    pub kernel: String,
    pub cipher_kernel: String,
    pub lanegate: String,
    pub debug_build: bool,
}

impl Machine {
    pub fn this() -> Result<Self> {
        let about = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let field = |name: &str| {
            let mut fields = about.lines().filter_map(|line| line.split_once(": "));
            fields.find(|(key, _)| key.trim() == name).map_or("?", |(_, value)| value)
        };
        let cpu = if cfg!(target_arch = "aarch64") {
            format!("Arm (implementer {}, part {})", field("CPU implementer"), field("CPU part"))
        } else {
            format!("{} (family {}, model {})", field("model name"), field("cpu family"), field("model"))
        };
        Ok(Self {
            cpu,
            cpus: measure::allowed_cpus()?.len(),
            gigahertz: field("cpu MHz").parse().map_or(0.0, |megahertz: f64| megahertz / 1e3),
            kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().into(),
            cipher_kernel: Kernel::choose().kernel.name().into(),
            lanegate: env!("CARGO_PKG_VERSION").into(),
            debug_build: cfg!(debug_assertions),
        })
    }

    pub fn describe(&self) -> String {
        let Self { cpu, cpus, kernel, cipher_kernel, lanegate, .. } = self;
        let warning =
            if self.debug_build { " This is a debug build, so its times mean nothing." } else { "" };
        format!(
            "{cpu}, {cpus} CPUs, Linux {kernel}, Lanegate {lanegate} with the cipher kernel {cipher_kernel}.{warning}"
        )
    }
}
