//! What runs without a command: a little of everything, in about two minutes.

use anyhow::Result;
use clap::Parser;

use crate::results::Results;
use crate::{aead, compare, forward, model};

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
    results.aead = aead::run(&Parser::try_parse_from(["aead"])?)?;
    for line in FORWARD {
        results.forward.push(forward::run(&[forward::Arguments::from_line(line)?])?);
    }
    if results.machine.cpus > 1 {
        let (outcome, rows) = model::run(&Parser::try_parse_from(MODEL.split(' '))?, &results.machine)?;
        results.model = Some(outcome);
        results.forward.push(rows);
    }
    match compare::obstacle() {
        Ok(()) => results.compare = compare::run(&Parser::try_parse_from(COMPARE.split(' '))?)?,
        Err(error) => eprintln!("No other gateway is measured: {error}"),
    }
    Ok(())
}
