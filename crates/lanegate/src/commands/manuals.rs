//! Writes the man pages and the shell completions, for a package.

use std::path::Path;

use anyhow::Result;
use clap_complete::Shell;

pub const FLAG: &str = "--write-manuals";

pub fn write(mut command: clap::Command, folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    for shell in [Shell::Bash, Shell::Fish, Shell::Zsh] {
        clap_complete::generate_to(shell, &mut command.clone(), "lanegate", folder)?;
    }
    command = command.disable_help_subcommand(true);
    command.build();
    write_pages(&command, folder)
}

fn write_pages(command: &clap::Command, folder: &Path) -> Result<()> {
    let source = concat!("Lanegate ", env!("CARGO_PKG_VERSION"));
    clap_mangen::Man::new(command.clone()).section("8").source(source).generate_to(folder)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, folder))
}
