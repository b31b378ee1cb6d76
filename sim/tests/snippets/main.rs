//! The simulator against answers worked out from the PTX ISA, on snippets of PTX.

mod arithmetic;
mod faults;
mod interface;
mod races;
mod tensor_memory;
mod tensors;
mod threads;

use ferrofuse_sim::{Chip, Error, Launch, Module, Options, Outcome, Report};

/// A kernel around `body`. It finds `%t` (its thread), `%out` (that thread's word of the buffer), `%buffer`, and
/// `%s` (the start of shared memory) set, and has `%r<16>`, `%d<8>`, `%h<4>` and `%p<4>` to itself.
fn kernel(body: &str) -> String {
    format!(
        ".version 8.4\n.target sm_90a\n.address_size 64\n.extern .shared .align 1024 .b8 shared[];
        .visible .entry snippet(.param .u64 buffer) {{
            .reg .b32 %r<16>, %t, %s; .reg .b64 %d<8>, %buffer, %out; .reg .b16 %h<4>; .reg .pred %p<4>;
            ld.param.u64 %buffer, [buffer]; mov.u32 %t, %tid.x; mov.u32 %s, shared;
            mad.wide.u32 %out, %t, 4, %buffer;
            {body}
        }}"
    )
}

/// A launch with 1 KiB of shared memory and a buffer of 256 words, of which the first 128 start as zero.
#[derive(Clone)]
struct Run {
    options: Options,
    threads: u32,
    cluster: u32,
}

impl Run {
    fn of(threads: u32) -> Self {
        Self { options: Options::default(), threads, cluster: 1 }
    }

    fn launch(&self, body: &str) -> Result<(Vec<u32>, Outcome), Error> {
        let chip = Chip::new(self.options.clone());
        let buffer = chip.allocate(1024)?;
        chip.fill(buffer, 512, 0)?;
        let parameters = buffer.to_le_bytes();
        let mut launch = Launch::new([self.cluster, 1, 1], [self.threads, 1, 1], &parameters);
        (launch.shared_bytes, launch.cluster) = (1024, self.cluster);
        let target = if self.options.compute_capability == (10, 0) { "sm_100a" } else { "sm_90a" };
        let outcome = chip.launch(&Module::parse(&kernel(body).replace("sm_90a", target))?, &launch)?;
        let mut words = vec![[0; 4]; self.threads as usize];
        chip.read(buffer, words.as_flattened_mut())?;
        Ok((words.into_iter().map(u32::from_le_bytes).collect(), outcome))
    }

    /// Each thread's `%r0` at the end.
    #[track_caller]
    fn results(&self, body: &str) -> Vec<u32> {
        self.launch(&format!("{body} st.global.u32 [%out], %r0;")).unwrap_or_else(|error| panic!("{error}")).0
    }

    #[track_caller]
    fn report(&self, body: &str) -> Report {
        match self.launch(body) {
            Err(Error::Fault(report)) => *report,
            other => panic!("{body}\ngave {other:?}"),
        }
    }
}
