//! Runs one of the host's programs, with arguments and never through a shell.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::program::without_our_variables;

/// Finds a program on `PATH` or in the system folders, as `PATH` may lack `/sbin`.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        std::env::split_paths(&path).chain(["/usr/sbin", "/sbin", "/usr/bin", "/bin"].map(PathBuf::from));
    let is_program =
        |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    folders.map(|folder| folder.join(program)).find(is_program)
}

pub fn find_nft() -> Result<PathBuf> {
    find("nft").context("`nft` is not installed; install nftables")
}

pub fn nft(script: &str) -> Result<String> {
    run("nft", &["-f", "-"], script)
}

/// Runs `program` with `input` as its standard input, and returns its standard output.
pub fn run(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let file = find(program).with_context(|| format!("`{program}` is not installed"))?;
    let mut command = Command::new(file);
    without_our_variables(&mut command).args(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot start `{program}`"))?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // A failed write is ignored, as the program's exit status says why it did not read.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output()
    })?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program}` failed ({}): {}", output.status, complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
