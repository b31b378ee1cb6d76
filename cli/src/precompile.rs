//! Filling the driver's cache of compiled kernels from several processes: one compiles on one core only.

use std::collections::HashSet;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ferrofuse::{Device, Kernel, kernels, testing};

use crate::failure::Result;
use crate::text::say;

/// Each process has a context, which costs time and device memory.
const MOST_PROCESSES: usize = 16;
/// A kernel that is in the cache loads faster than this.
const CACHED: Duration = Duration::from_millis(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// Only the kernels whose names hold one of these
    parts: Vec<String>,
    /// Compile the kernels with these indices, in this process
    #[arg(long, value_delimiter = ',')]
    share: Vec<usize>,
}

pub fn run(Arguments { parts, share }: &Arguments) -> Result<()> {
    let device = Device::cuda(0)?;
    if share.is_empty() {
        let named =
            |kernel: &Kernel| parts.is_empty() || parts.iter().any(|part| kernel.name().contains(part));
        return fill_cache(&device, kernels().filter(|it| named(it) && device.with_arch(it.arch()).is_ok()));
    }
    for kernel in share.iter().filter_map(|&index| kernels().nth(index)) {
        if let Err(why) = testing::load(&device, kernel) {
            say!("{} does not load: {why}", kernel.name());
        }
    }
    Ok(())
}

/// A kernel that fails to compile is left for whoever needs it to report.
pub fn fill_cache(device: &Device, wanted: impl Iterator<Item = &'static Kernel>) -> Result<()> {
    let wanted: HashSet<_> = wanted.map(|kernel| (kernel.name(), kernel.arch())).collect();
    let mut rest = kernels().enumerate().filter(|(_, it)| wanted.contains(&(it.name(), it.arch())));
    // With a warm cache, other processes would only add their start-up.
    rest.find(|(_, kernel)| {
        let started = Instant::now();
        testing::load(device, kernel).is_err() || started.elapsed() > CACHED
    });
    let rest: Vec<String> = rest.map(|(index, _)| index.to_string()).collect();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let count = rest.len().div_ceil(2).min(cores).min(MOST_PROCESSES);
    let spawn = |first: usize| {
        let share: Vec<&str> = rest.iter().skip(first).step_by(count).map(String::as_str).collect();
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["precompile", "--share", &share.join(",")])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()
    };
    for mut child in (0..count).map(spawn).collect::<std::io::Result<Vec<Child>>>()? {
        child.wait()?;
    }
    Ok(())
}
