//! The links beneath a bond, a VLAN, a bridge or Hyper-V's synthetic NIC.

use std::io;

use lanegate_sys::ethtool;

use crate::host::netlink::{LinkInfo, Netlink};

/// The offloads that merge received packets, by the kernel's name and by that of `ethtool -K`.
const MERGING: [(&str, &str); 3] = [("rx-gro", "gro"), ("rx-gro-hw", "rx-gro-hw"), ("rx-lro", "lro")];

/// Those of `all` links that pass their packets up to `link`, directly or through others.
pub fn links_beneath(all: Vec<LinkInfo>, link: u32) -> Vec<LinkInfo> {
    let (mut rest, mut found) = (all, Vec::new());
    let mut uppers: Vec<_> = rest.extract_if(.., |it| it.index == link).map(|it| (link, it.parent)).collect();
    while let Some((upper, parent)) = uppers.pop() {
        for lower in rest.extract_if(.., |it| it.master == Some(upper) || Some(it.index) == parent) {
            uppers.push((lower.index, lower.parent));
            found.push(lower);
        }
    }
    found
}

/// Generic XDP turns GRO off only on its own link. A packet that a link beneath has merged fits no frame, and is lost.
pub fn gro_problem(netlink: &mut Netlink, name: &str, link: u32) -> io::Result<Option<String>> {
    // These have the setting too, and never receive in a way that merges.
    let receives = |it: &LinkInfo| !it.is_stacked && ethtool::describe(&it.name).name != "tun";
    let cure = |LinkInfo { name, .. }: LinkInfo| {
        let active = ethtool::active_features(&name).unwrap_or_default();
        let on = MERGING.iter().filter(|(feature, _)| active.iter().any(|it| it == feature));
        let settings: String = on.map(|(_, setting)| format!(" {setting} off")).collect();
        (!settings.is_empty()).then(|| format!("`ethtool -K {name}{settings}`"))
    };
    let cures: Vec<_> =
        links_beneath(netlink.links()?, link).into_iter().filter(receives).filter_map(cure).collect();
    Ok((!cures.is_empty()).then(|| {
        format!(
            "links beneath {name} merge the packets that they receive, which XDP then loses; run {}",
            cures.join(" and ")
        )
    }))
}
