//! A process whose system trusts an authority of the test's own.

use std::process::Command;

use lock_tests::{Authority, run};

/// Runs `test` again in such a process, with `url` in the variable `SERVER_URL`.
pub fn rerun_trusting(system: &Authority, test: &str, url: &str) {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", test]).env("SERVER_URL", url);
    let report = run(child.env("SSL_CERT_FILE", system.ca_file()));
    assert!(report.contains(" 1 passed"), "{report}");
}
