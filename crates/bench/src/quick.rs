//! What runs without a command: a little of everything, in about two minutes.

use anyhow::Result;

use crate::results::Results;
use crate::{aead, compare, forward, model, parse_line};

const FORWARD: [&str; 4] = [
    "--rounds 3 --architectures pipeline --threads 4",
    "--rounds 3 --frames 64 --flows 1,32,1024",
    "--rounds 1 --drivers filled --cases encrypt --frames imix --architectures pipeline --loads 0.25,0.75,2,10",
    "--rounds 3 --drivers filled --cases encrypt --frames imix --architectures workers,pipeline --threads 1,2",
];
const MODEL: &str = "model --rounds 3";
const COMPARE: &str = "compare --rounds 3 --seconds 1 --scenarios site --udp-sizes 64 --pinning off --contenders \
    lanegate-kernel,lanegate-xdp,wireguard-go,boringtun,gotatun,kernel-wireguard,openvpn-aes-128-gcm,strongswan-aes-128-gcm";

pub fn run(results: &mut Results) -> Result<()> {
    results.aead = aead::run(&parse_line("aead")?)?;
    for line in FORWARD {
        results.forward.push(forward::run(&[parse_line(&format!("forward {line}"))?])?);
    }
    if results.machine.cpus > 1 {
        let (outcome, rows) = model::run(&parse_line(MODEL)?, &results.machine)?;
        results.model = Some(outcome);
        results.forward.push(rows);
    }
    match compare::check_requirements() {
        Ok(()) => results.compare = compare::run(&parse_line(COMPARE)?)?,
        Err(error) => eprintln!("No other gateway is measured: {error}"),
    }
    Ok(())
}
