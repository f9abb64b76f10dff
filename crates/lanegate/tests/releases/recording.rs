//! What a release's programs printed and stored, as `scripts/record-release.sh` has recorded it in a folder beside this
//! file. The tests of both programs share this module. A recording's output is never edited: it stands for what users
//! have on their disks and in their scripts.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

#[derive(Clone)]
pub struct Recording {
    pub version: String,
    pub folder: PathBuf,
}

/// Runs `test` on each release's recording.
pub fn for_each_release(test: impl Fn(&Recording)) {
    let releases = Path::new(env!("CARGO_MANIFEST_DIR")).join("../lanegate/tests/releases");
    let mut folders: Vec<_> = releases.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    folders.retain(|path| path.is_dir());
    assert!(!folders.is_empty(), "{} has no recording", releases.display());
    for folder in folders {
        let version = folder.file_name().unwrap().to_str().unwrap().to_owned();
        println!("against release {version}");
        test(&Recording { version, folder });
    }
}

impl Recording {
    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        let text = std::fs::read_to_string(self.folder.join(file)).unwrap_or_default();
        assert!(!text.is_empty(), "the recording of {} lacks {file}", self.version);
        text
    }

    /// Every command, flag and listed value in the release's `--help` must still parse. Each trial ends with `--help`,
    /// so that nothing is carried out.
    pub fn assert_command_line_is_accepted(&self, name: &str, program: &str) {
        let pages = format!("\n{}", self.read(&format!("output/{name}.help")));
        let pages: Vec<_> = pages.split(&format!("\n$ {name} ")).skip(1).collect();
        assert!(pages.len() > 1, "the recording has no subcommand");
        for page in pages {
            let (command, help) = page.split_once("--help\n").unwrap();
            let try_with = |argument: &str| {
                let arguments = format!("{command} {argument} --help");
                let output = Command::new(program).args(arguments.split_whitespace()).output().unwrap();
                String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
            };
            // An unknown command can pass for a link's name, and then the help is the whole program's.
            let todays_help = try_with("");
            assert!(
                todays_help.contains(format!("Usage: {name} {command}").trim_end()),
                "{command}\n{todays_help}"
            );
            let ([required, total], [was_required, was_total]) = (operands(&todays_help), operands(help));
            assert!(
                required <= was_required && total >= was_total,
                "{command}has other operands\n{todays_help}"
            );

            let flags = flags(help);
            assert!(flags.iter().any(|flag| flag.name == "--help"), "cannot read\n{help}");
            for Flag { name: flag, takes_value, values } in flags {
                let is_accepted = |said: &str| said.contains("Usage: ") && !said.starts_with("error");
                let said = try_with(flag);
                let is_known = match flag {
                    "-V" | "--version" => said.starts_with(&format!("{name} ")),
                    _ if takes_value => said.contains("a value is required"),
                    _ => is_accepted(&said),
                };
                assert!(is_known, "{name} {command}{flag}\n{said}");
                for value in values {
                    let said = try_with(&format!("{flag}={value}"));
                    assert!(is_accepted(&said), "{name} {command}{flag}={value}\n{said}");
                }
            }
        }
    }
}

/// How many operands a help page's usage line requires, and how many it takes.
fn operands(help: &str) -> [usize; 2] {
    let usage = help.lines().find(|line| line.starts_with("Usage: ")).unwrap();
    let count =
        |opening: char| usage.split(' ').filter(|it| it.starts_with(opening) && *it != "[OPTIONS]").count();
    [count('<'), count('<') + count('[')]
}

struct Flag<'a> {
    name: &'a str,
    takes_value: bool,
    /// The values that the help lists, if it lists any.
    values: Vec<&'a str>,
}

/// The flags of a help page, in either of clap's layouts. A short flag and its long form are two entries.
fn flags(help: &str) -> Vec<Flag<'_>> {
    let mut flags = Vec::new();
    for line in help.lines().skip_while(|line| *line != "Options:") {
        let text = line.trim_start();
        if text.starts_with('-') && line.len() - text.len() <= "  -x, ".len() {
            let synopsis = text.split("  ").next().unwrap();
            let names = synopsis.split([',', ' ']).filter(|word| word.starts_with('-'));
            flags.extend(names.map(|name| Flag {
                name,
                takes_value: synopsis.contains('<'),
                values: Vec::new(),
            }));
        }
        let Some(Flag { values, .. }) = flags.last_mut() else { continue };
        if let Some((_, list)) = text.split_once("[possible values: ") {
            values.extend(list.split(']').next().unwrap().split(", "));
        } else if let Some(item) = text.strip_prefix("- ") {
            values.extend(item.split(':').next());
        }
    }
    flags
}

/// Every value in `old` must be at the same place in `new`, which may have more fields. `path` names that place.
#[track_caller]
pub fn assert_contains(new: &Value, old: &Value, path: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            for (key, old) in old {
                let new = new.get(key).unwrap_or_else(|| panic!("{path}.{key} is gone"));
                assert_contains(new, old, &format!("{path}.{key}"));
            }
        }
        (Value::Array(new), Value::Array(old)) => {
            assert_eq!(new.len(), old.len(), "the length of {path}");
            for (index, (new, old)) in new.iter().zip(old).enumerate() {
                assert_contains(new, old, &format!("{path}[{index}]"));
            }
        }
        // Reading and printing a float may change its last digit.
        (Value::Number(new), Value::Number(old)) if new.is_f64() && old.is_f64() => {
            let (new, old) = (new.as_f64().unwrap(), old.as_f64().unwrap());
            assert!((new - old).abs() <= old.abs() * 1e-12, "{path} is {new}, and was {old}");
        }
        _ => assert_eq!(new, old, "{path}"),
    }
}
