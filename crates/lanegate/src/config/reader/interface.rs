//! The keys of `[Interface]`.

use lanegate_engine::{Architecture, MAX_THREADS};

use crate::config::keys::Key;
use crate::config::syntax::Entry;
use crate::config::values::{self, Dns, Parsed};
use crate::config::{Hook, Interface, Stage, Table, role_values};

/// The smallest that IPv4 allows.
pub const MIN_MTU: u16 = 68;
const MAX_ADDRESSES: usize = 4096;
const MAX_FORWARDS: usize = 4096;

pub fn set(interface: &mut Interface, key: Key, value: &str, entry: &Entry) -> Parsed<()> {
    match key {
        Key::PrivateKey => interface.private_key = values::key::<lanegate_wireguard::SecretKey>(value)?,
        Key::ListenPort => interface.listen_port = values::udp_port(value)?,
        Key::FwMark => interface.fwmark = values::fwmark(value)?,
        Key::Address => {
            for address in values::spaced_list(value, values::prefix)? {
                if !interface.addresses.contains(&address) {
                    interface.addresses.push(address);
                }
                if interface.addresses.len() > MAX_ADDRESSES {
                    return Err(format!("the limit is {MAX_ADDRESSES} addresses"));
                }
            }
        }
        Key::DNS => {
            for item in values::spaced_list(value, values::dns)? {
                match item {
                    Dns::Server(server) => interface.dns_servers.push(server),
                    Dns::Domain(domain) => interface.dns_domains.push(domain),
                }
            }
        }
        Key::MTU if value.is_empty() => interface.mtu = None,
        Key::MTU => interface.mtu = Some(values::number(value, MIN_MTU..=u16::MAX)?),
        Key::Table if value.is_empty() => interface.table = Table::Auto,
        Key::Table => interface.table = values::table(value)?,
        Key::PreUp => add_hook(interface, Stage::PreUp, entry)?,
        Key::PostUp => add_hook(interface, Stage::PostUp, entry)?,
        Key::PreDown => add_hook(interface, Stage::PreDown, entry)?,
        Key::PostDown => add_hook(interface, Stage::PostDown, entry)?,
        Key::SaveConfig => {
            interface.save_config = values::choice(value, &[("true", true), ("false", false)])?
        }
        Key::CPUs => interface.cpus.extend(values::cpus(value)?),
        Key::Threads => interface.threads = Some(values::number(value, 1..=MAX_THREADS)?),
        Key::Architecture => {
            let named = Architecture::NAMES.map(|(name, architecture)| (name, Some(architecture)));
            interface.architecture = values::choice(value, &[&[("auto", None)], &named[..]].concat())?
        }
        Key::HostFirewall => interface.bypasses_firewall = values::choice(value, &[("bypass", true)])?,
        Key::EAL => interface.eal.extend(values::words(&entry.value).into_iter().map(str::to_owned)),
        Key::Relay => interface.relays = values::choice(value, &[("on", true), ("off", false)])?,
        Key::NAT => interface.nat.exit = Some(values::name(value)?),
        Key::NATAddress => interface.nat.addresses.extend(role_values::nat_addresses(value)?),
        Key::NATPorts => interface.nat.ports = Some(role_values::port_range(value)?),
        Key::Forward if interface.nat.forwards.len() == MAX_FORWARDS => {
            return Err(format!("the limit is {MAX_FORWARDS} ports"));
        }
        Key::Forward => interface.nat.forwards.push(role_values::forward(value)?),
        Key::Permit | Key::Deny | Key::RateLimit => {
            role_values::set_policy(&mut interface.policy, key, value)?
        }
        Key::ListenTCP => interface.listen_tcp = Some(values::number(value, 1..=u16::MAX)?),
        Key::Metrics => interface.metrics = values::listen_address(value)?,
        Key::FailoverAddress => {
            interface.failover_addresses.extend(values::spaced_list(value, values::own_address)?)
        }
        _ => unreachable!("{key:?} is no key of [Interface]"),
    }
    Ok(())
}

/// A command is the shell's to read, so nothing in it is repaired.
fn add_hook(interface: &mut Interface, stage: Stage, entry: &Entry) -> Parsed<()> {
    if entry.raw_value.is_empty() && !entry.value.is_empty() {
        return Err("write a plain `=` before the command".into());
    }
    let command = match str::from_utf8(entry.raw_value) {
        Ok(text) => text.trim_matches(crate::config::text::is_blank).into(),
        Err(_) => entry.raw_value.to_vec(),
    };
    interface.hooks.extend(Some(Hook { stage, command }).filter(|hook| !hook.command.is_empty()));
    Ok(())
}
