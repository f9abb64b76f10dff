//! Whether the machine has enough free huge pages.

use std::path::Path;

use super::{names_in, read, with_commands};

/// The huge page size to recommend, because a running machine can most easily allocate it.
const USUAL_PAGE_KB: usize = 2048;

pub fn obstacle(root: &Path, node: Option<usize>, megabytes: usize) -> Option<String> {
    const MACHINE: &str = "sys/kernel/mm/hugepages";
    // A kernel without NUMA has no folders for nodes.
    let local = node.map(|node| (node, format!("sys/devices/system/node/node{node}/hugepages")));
    let (place, folder) = match local.filter(|(_, folder)| root.join(folder).exists()) {
        Some((node, folder)) => (format!(" on NUMA node {node}"), folder),
        None => (String::new(), MACHINE.to_owned()),
    };
    let size_of = |name: &String| name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok();
    let sizes: Vec<usize> = names_in(root.join(&folder)).iter().filter_map(size_of).collect();
    let Some(&page_kb) = sizes.iter().min_by_key(|size| size.abs_diff(USUAL_PAGE_KB)) else {
        return Some("the kernel has no huge pages; boot one that is built with CONFIG_HUGETLBFS".to_owned());
    };
    let count = |folder: &str, size: usize, what: &str| {
        let file = root.join(format!("{folder}/hugepages-{size}kB/{what}_hugepages"));
        read(file).parse::<usize>().unwrap_or(0)
    };
    // The kernel counts pages that another process has reserved as free, and may allocate more on demand.
    let available_kb = |&size: &usize| {
        let unreserved = count(MACHINE, size, "free").saturating_sub(count(MACHINE, size, "resv"));
        let on_demand = count(MACHINE, size, "nr_overcommit").saturating_sub(count(MACHINE, size, "surplus"));
        count(&folder, size, "free").min(unreserved).saturating_add(on_demand).saturating_mul(size)
    };
    let free_kb = sizes.iter().map(available_kb).fold(0, usize::saturating_add);
    let missing = (megabytes * 1024).saturating_sub(free_kb).div_ceil(page_kb);
    let total = count(&folder, page_kb, "nr") + missing;
    let message =
        format!("DPDK needs {megabytes} MB of huge pages{place}, and {} MB are free:", free_kb / 1024);
    let command = format!("echo {total} > /{folder}/hugepages-{page_kb}kB/nr_hugepages");
    (missing > 0).then(|| with_commands(message, [command]))
}
