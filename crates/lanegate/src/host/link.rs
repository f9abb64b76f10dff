//! The TUN link. Another program may rename it, move it to another namespace or delete it at any time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use lanegate_sys::tun;
use rustix::fs::{CWD, FileType, Mode};
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use super::netlink::{LinkInfo, Netlink};
use crate::link_name::LinkName;

const DEVICE_FILE: &str = "/dev/net/tun";
pub const DEFAULT_MTU: u32 = 1420;
/// How many packets each of the TUN device's queues holds. The kernel's default of 500 lasts about a millisecond of a
/// flood, which is less than the reader may have to wait for a CPU.
const QUEUE_LEN: u32 = 4096;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkState {
    /// `None` while the link is in another network namespace.
    pub index: Option<u32>,
    pub is_up: bool,
    pub mtu: u32,
}

pub struct Link {
    device: OwnedFd,
    further_queues: Vec<OwnedFd>,
    /// The process that passed us the device may have further use for it, so we do not delete it.
    pub is_inherited: bool,
}

/// A number that identifies our network namespace.
pub fn own_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/net").ok().map(|namespace| namespace.ino())
}

/// Creates `/dev/net/tun`, as a container may have access to the device and still lack its file.
fn make_device_file() -> io::Result<()> {
    std::fs::create_dir_all("/dev/net")?;
    let (mode, number) = (Mode::RUSR | Mode::WUSR, rustix::fs::makedev(10, 200));
    Ok(rustix::fs::mknodat(CWD, DEVICE_FILE, FileType::CharacterDevice, mode, number)?)
}

fn with_cure(error: &io::Error) -> String {
    match Errno::from_io_error(error) {
        Some(Errno::NOENT | Errno::NODEV) => {
            format!("{error}; run `modprobe tun`, or give the container the device {DEVICE_FILE}")
        }
        _ => format!("{error}; run as root, and in a container with NET_ADMIN and the device {DEVICE_FILE}"),
    }
}

pub fn name_taken(name: &LinkName) -> String {
    format!("a link called {name} exists already; remove it, or choose another name")
}

/// Why no TUN link can be made, as far as that shows without making one.
pub fn device_obstacle() -> Option<String> {
    let error = std::fs::File::options().read(true).write(true).open(DEVICE_FILE).err()?;
    let can_make_file = error.kind() == io::ErrorKind::NotFound && Path::new("/sys/class/misc/tun").exists();
    (!can_make_file).then(|| format!("cannot open {DEVICE_FILE}: {}", with_cure(&error)))
}

impl Link {
    pub fn create(name: &LinkName, queues: usize) -> Result<Self> {
        let create = || tun::create(name.as_str(), queues);
        let created = create().or_else(|error| match error.kind() {
            io::ErrorKind::NotFound if make_device_file().is_ok() => create(),
            _ => Err(error),
        });
        let queues = created.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::BUSY | Errno::EXIST) => anyhow!(name_taken(name)),
            _ => anyhow!("cannot create the link {name}: {}", with_cure(&error)),
        })?;
        let link = Self::with_queues(queues, false)?;
        Netlink::open()?
            .set_queue_len(link.index()?, QUEUE_LEN)
            .context("cannot set the link's queue length")?;
        link.set_mtu(DEFAULT_MTU).map(|()| link)
    }

    /// Changes nothing about the link.
    pub fn with_queues(queues: Vec<OwnedFd>, is_inherited: bool) -> Result<Self> {
        let mut queues = queues.into_iter();
        let device = queues.next().context("the TUN device has no queue")?;
        tun::describe(&device).context("the descriptor is no TUN device")?;
        Ok(Self { device, further_queues: queues.collect(), is_inherited })
    }

    pub fn adopt(device: OwnedFd) -> Result<Self> {
        let link = Self::with_queues(vec![device], true)?;
        // A caller that keeps the privileges, or the link in another namespace, must see to the MTU itself.
        if !link.is_moved() {
            let _ = link.set_mtu(DEFAULT_MTU);
        }
        Ok(link)
    }

    pub fn set_mtu(&self, mtu: u32) -> Result<()> {
        let index = self.index()?;
        let set = self.in_its_namespace(|mut netlink, _| netlink.set_mtu(index, mtu).map(Some));
        set.map(drop).with_context(|| format!("cannot set the MTU to {mtu}"))
    }

    pub fn queues(&self) -> Vec<BorrowedFd<'_>> {
        [&self.device].into_iter().chain(&self.further_queues).map(AsFd::as_fd).collect()
    }

    pub fn is_deleted(&self) -> bool {
        tun::describe(&self.device).is_err()
    }

    fn foreign_namespace(&self) -> Option<OwnedFd> {
        let namespace = tun::namespace(&self.device).ok()?;
        (rustix::fs::fstat(&namespace).ok()?.st_ino != own_namespace()?).then_some(namespace)
    }

    pub fn is_moved(&self) -> bool {
        self.foreign_namespace().is_some()
    }

    /// Runs `work` with the link's present name, in its namespace. No socket stays open there, as it would keep the
    /// namespace alive. `None` if the link is gone.
    fn in_its_namespace<T: Send>(
        &self,
        work: impl FnOnce(Netlink, &str) -> io::Result<Option<T>> + Send,
    ) -> io::Result<Option<T>> {
        let Ok(description) = tun::describe(&self.device) else { return Ok(None) };
        let work = || work(Netlink::open()?, &description.name);
        let Some(namespace) = self.foreign_namespace() else { return work() };
        let visit = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(visit).join().unwrap_or(Ok(None)))
    }

    pub fn info(&self) -> io::Result<Option<LinkInfo>> {
        self.in_its_namespace(|mut netlink, name| netlink.link(name))
    }

    pub fn index(&self) -> Result<u32> {
        Ok(self.info()?.context("the link is gone")?.index)
    }

    /// `None` while the link is being moved or renamed, or if it is gone.
    pub fn state(&self) -> Result<Option<LinkState>> {
        let info = self.info().context("cannot read the link's state")?;
        let is_here = !self.is_moved();
        Ok(info.map(|LinkInfo { index, is_up, mtu, .. }| LinkState {
            index: is_here.then_some(index),
            is_up,
            mtu,
        }))
    }

    /// Deletes the link now, if it is ours and in our namespace. Otherwise it goes when its last descriptor closes.
    pub fn delete(&self) {
        if !self.is_inherited
            && !self.is_moved()
            && let (Ok(index), Ok(mut netlink)) = (self.index(), Netlink::open())
        {
            let _ = netlink.remove_link(index);
        }
    }
}
