//! Compiles the DPDK shim against the system's library.

fn main() {
    println!("cargo::rerun-if-changed=src/dpdk");
    #[cfg(feature = "dpdk")]
    build_shim();
}

#[cfg(feature = "dpdk")]
fn build_shim() {
    let mut query = pkg_config::Config::new();
    query.atleast_version("22.11").cargo_metadata(false);
    if let Err(error) = query.probe("libdpdk") {
        println!(
            "cargo::error=the feature `dpdk` needs DPDK 22.11 or later (on Debian: apt install libdpdk-dev)"
        );
        return eprintln!("{error}");
    }
    // The crate `pkg-config` drops flags such as `-march`, which DPDK's headers need.
    let flags = std::process::Command::new(std::env::var_os("PKG_CONFIG").unwrap_or("pkg-config".into()))
        .args(["--cflags", "libdpdk"])
        .output()
        .expect("pkg-config ran a moment ago");
    let mut build = cc::Build::new();
    for flag in String::from_utf8_lossy(&flags.stdout).split_whitespace() {
        build.flag(flag);
    }
    let files = ["control", "packets", "unmap"].map(|name| format!("src/dpdk/{name}.c"));
    build.files(files).opt_level(3).compile("lanegate_dpdk_shim");
    query.cargo_metadata(true).probe("libdpdk").expect("it was found a moment ago");
}
