//! What processes have used.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

/// The CPU time of this process.
pub fn own_cpu() -> Result<Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}

/// The CPU time of these processes and of their children, living and dead.
pub fn cpu_of(pids: &[u32]) -> Result<Duration> {
    let is_listed = |pid: i32| pids.contains(&pid.cast_unsigned());
    let mut total = Duration::ZERO;
    // A process that ends while they are listed is left out.
    for process in all_processes()?.flatten() {
        let stat = process.stat().ok();
        let Some(stat) = stat.filter(|stat| is_listed(stat.pid) || is_listed(stat.ppid)) else {
            continue;
        };
        total += ticks((stat.cutime + stat.cstime).cast_unsigned());
        // This clock is finer than the ticks, which would round a short round down to nothing.
        let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(stat.pid));
        total += clock
            .and_then(ClockId::now)
            .map_or(Duration::ZERO, Duration::from);
    }
    Ok(total)
}

/// The resident memory of this process.
pub fn resident_bytes() -> Result<f64> {
    let kib = Process::myself()?.status()?.vmrss;
    Ok(kib.context("the kernel reports no resident memory")? as f64 * 1024.0)
}

fn ticks(count: u64) -> Duration {
    Duration::from_secs_f64(count as f64 / procfs::ticks_per_second() as f64)
}
