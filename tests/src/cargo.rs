//! Running Cargo from a test.

use std::process::Command;

/// `cargo run --example NAME --`, from the root of the repository.
pub fn example(name: &str) -> Command {
    let mut cargo = cargo_command(env!("CARGO"));
    cargo.args(["run", "--quiet", "--example", name, "--"]);
    cargo
}

/// A command for Cargo, or for a script that runs it, from the root of the repository.
pub fn cargo_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    // Build scripts watch the variables that Cargo sets for a test, and would all run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}
