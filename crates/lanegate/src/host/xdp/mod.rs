//! Loads the XDP program, and attaches it to links. Nothing here changes a link's settings.

mod holder;
mod link;
mod stack;

use std::io;

use anyhow::{Context, Result, anyhow, bail};
use lanegate_ports::xdp::{LinkSpec, Program};
use rustix::io::Errno;

pub use self::link::{XdpLink, describe_driver};
pub use self::stack::gro_problem;
use super::netlink::Netlink;

pub fn load() -> Result<Program> {
    Program::load().map_err(|error| {
        let fix = match Errno::from_io_error(&error) {
            Some(Errno::PERM) => "run as root, and in a container with BPF, PERFMON and NET_ADMIN",
            _ => "it needs Linux 6.1 or later, with CONFIG_BPF_SYSCALL and CONFIG_XDP_SOCKETS",
        };
        anyhow!("cannot load the XDP program: {error}; {fix}")
    })
}

impl XdpLink {
    /// Attaches the program and logs any warnings. Returns what the packet process needs to open the link's sockets.
    pub fn attach(&self, program: &mut Program, threads: usize) -> Result<LinkSpec> {
        let Self { name, index, mtu, .. } = self;
        let is_native = self.attach_in_best_mode(program)?;
        self.advice(is_native, threads).iter().for_each(|warning| tracing::warn!("{warning}"));
        let info = Netlink::open()?.link_at(*index)?.with_context(|| format!("{name} is gone"))?;
        Ok(LinkSpec::new(name, *index, *mtu, &describe_driver(&info), is_native))
    }

    /// Returns whether the program runs natively. Some drivers refuse it as if they had no XDP, others with an error.
    fn attach_in_best_mode(&self, program: &mut Program) -> Result<bool> {
        let has = |error: &io::Error, errnos: &[Errno]| {
            Errno::from_io_error(error).is_some_and(|it| errnos.contains(&it))
        };
        let natively = if self.may_be_native() {
            program.attach(self.index, true)
        } else {
            Err(Errno::OPNOTSUPP.into())
        };
        let attached = match natively {
            Err(error) if has(&error, &[Errno::OPNOTSUPP]) => {
                program.attach(self.index, false).map(|()| false)
            }
            attached => attached.map(|()| true),
        };
        match attached {
            Ok(is_native) => Ok(is_native),
            Err(error) if has(&error, &[Errno::BUSY, Errno::EXIST]) => bail!("{}", self.taken()),
            Err(error) => {
                bail!("the driver of {} refuses the XDP program: {error}; {}", self.name, self.likely_fixes())
            }
        }
    }

    /// Says whose XDP program is in the way.
    pub fn taken(&self) -> String {
        let name = &self.name;
        match holder::advice(self.index) {
            Some(advice) => format!("{name} has an XDP program already, {advice}"),
            None if self.has_program => format!(
                "{name} has an XDP program already; stop what put it there, or run `ip link set {name} xdp off`"
            ),
            None => format!("a bond, VLAN or bridge above {name} has an XDP program; stop what put it there"),
        }
    }
}
