#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    lanegate::main()
}
