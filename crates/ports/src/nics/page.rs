//! Generates the table of `docs/nics.md`, and checks that the file is up to date.

use super::*;

const TABLE_START: &str = "<!-- Generated from ports/src/nics.rs -->";
const TABLE_END: &str = "<!-- End of the generated table -->";

fn xdp_cell(nic: &Nic) -> String {
    match nic.xdp {
        Xdp::Absent => "Generic".into(),
        Xdp::Unusable(reason) => format!("Generic, as in native mode {reason}"),
        Xdp::Native(NativeXdp { max_mtu, halves_queues, .. }) => {
            let queues = if halves_queues { ", with at most half of its queues" } else { "" };
            format!("Native up to an MTU of {max_mtu}{queues}")
        }
    }
}

fn dpdk_cell(nic: &Nic) -> String {
    let binding = match nic.binding {
        _ if nic.dpdk_drivers.is_empty() => return "Use the NIC itself, with the port's `VLAN` key".into(),
        Binding::Any => String::new(),
        Binding::NotGenericUio => "Not with `uio_pci_generic`.".into(),
        Binding::Bifurcated { driver, .. } => format!("It stays bound to `{driver}`."),
    };
    let checksums = match nic.checksums {
        Checksums::Both => "",
        Checksums::SlowsTransmit => "Transmit checksum offload only on a port with IPv6.",
        Checksums::ReceiveOnly => "No transmit checksum offload.",
        Checksums::TransmitOnly => "No receive checksum offload.",
        Checksums::Neither => "No checksum offload.",
    };
    let sentences: Vec<_> =
        [&binding, checksums, nic.dpdk_note].into_iter().filter(|it| !it.is_empty()).collect();
    sentences.join(" ")
}

fn table() -> String {
    let row = |nic: &Nic| {
        let Nic { title, kernel_drivers, run, read, unknown, .. } = nic;
        let (drivers, run) = (kernel_drivers.join("`, `"), if run.is_empty() { "No" } else { run });
        format!(
            "| {title} (`{drivers}`) | {} | {} | {run} | {read} | {unknown} |\n",
            xdp_cell(nic),
            dpdk_cell(nic)
        )
    };
    let head = "| NIC, and its Linux driver | XDP | DPDK | Tested | Source code read | Open questions |\n|---|---|---|---|---|---|\n";
    head.to_owned() + &ALL.iter().map(row).collect::<String>()
}

#[test]
fn the_page_is_up_to_date() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/nics.md");
    let page = std::fs::read_to_string(file).unwrap();
    let (before, after) = (page.split_once(TABLE_START).unwrap().0, page.split_once(TABLE_END).unwrap().1);
    let fresh = format!("{before}{TABLE_START}\n\n{}\n{TABLE_END}{after}", table());
    if std::env::var_os("UPDATE_REFERENCE").is_some() {
        std::fs::write(file, fresh).unwrap();
    } else {
        assert!(page == fresh, "docs/nics.md is out of date; the top of nics.rs says how to update it");
    }
}
