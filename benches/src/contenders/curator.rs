//! Curator's `InterProcessMutex`, driven by `CuratorLoad.java`.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail};
use lock_tests::Process;

use crate::load::{Arrivals, Body, Keys, Load, Tally};
use crate::race::Pace;
use crate::sites::Site;
use crate::usage;

const SOURCE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/src/contenders/CuratorLoad.java"
);
const JARS: &str = "zookeeper slf4j-nop guava curator-client curator-framework curator-recipes";

pub struct Jvm {
    process: Process,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Jvm {
    /// The site's JVM. A new one first works until its code, and the server's, has been compiled.
    pub fn of(site: &Site, pace: Pace) -> Result<&Mutex<Self>> {
        if let Some(jvm) = site.jvm.get() {
            return Ok(jvm);
        }
        let jars = JARS
            .split(' ')
            .map(|jar| format!("/usr/share/java/{jar}.jar"));
        let mut java = Command::new("java");
        java.args([
            "-cp",
            &jars.collect::<Vec<_>>().join(":"),
            SOURCE,
            &site.address(),
        ]);
        let mut process = Process::spawn(java.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let (input, output) = process.pipes();
        let mut jvm = Self {
            process,
            input,
            output: BufReader::new(output),
        };
        let warm_up = Load {
            clients: 1,
            callers: 16,
            arrivals: Arrivals::BackToBack,
            keys: Keys::Drawn {
                count: 32,
                skew: 0.0,
            },
            key_bytes: 16,
            body: Body::Empty,
        };
        jvm.run(&warm_up, Duration::from_secs(pace.pick(15, 1)))?;
        Ok(site.jvm.get_or_init(|| Mutex::new(jvm)))
    }

    pub fn run(&mut self, load: &Load, window: Duration) -> Result<Tally> {
        let Load {
            clients,
            callers,
            key_bytes,
            body,
            ..
        } = load;
        let (drawn, skew) = match load.keys {
            Keys::Own => (0, 0.0),
            Keys::Drawn { count, skew } => (count, skew),
        };
        let (pid, nanos) = ([self.process.id()], window.as_nanos());
        let cpu = usage::cpu_of(&pid)?;
        writeln!(
            self.input,
            "{clients} {callers} {drawn} {skew} {key_bytes} {body:?} {nanos}"
        )?;
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        let numbers = line.split_whitespace().map(str::parse);
        let numbers: Vec<u64> = numbers.collect::<Result<_, _>>()?;
        let [in_time, elapsed, waits @ ..] = &numbers[..] else {
            bail!("its process ended");
        };
        Ok(Tally {
            waits: waits.iter().copied().map(Duration::from_nanos).collect(),
            in_time: usize::try_from(*in_time)?,
            gave_up: 0,
            elapsed: Duration::from_nanos(*elapsed),
            client_cpu: usage::cpu_of(&pid)?.saturating_sub(cpu),
        })
    }
}
