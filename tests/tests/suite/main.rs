//! The tests that run on both the GPU and the simulator. See `docs/testing.md`.

mod attention;
mod bad_index;
mod blackwell;
mod clusters;
mod determinism;
mod dual_gemm;
mod experts;
mod from_cust;
mod layer;
mod quantize;
mod quantize_fp8;
mod references;
mod refusals;
mod shared_rows;
mod simulator;
mod smoke;
mod streams;
mod variants;

use std::process::ExitCode;

use ferrofuse_tests::Suite;

fn main() -> ExitCode {
    Suite::main(|suite| {
        smoke::register(suite);
        references::register(suite);
        refusals::register(suite);
        simulator::register(suite);
        attention::register(suite);
        dual_gemm::register(suite);
        experts::register(suite);
        blackwell::register(suite);
        clusters::register(suite);
        layer::register(suite);
        quantize::register(suite);
        quantize_fp8::register(suite);
        shared_rows::register(suite);
        streams::register(suite);
        from_cust::register(suite);
        variants::register(suite);
        determinism::register(suite);
    })
}
