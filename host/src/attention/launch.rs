//! Fills in the kernels' parameters, and launches them.

use super::{plan, problem};
use crate::backend::Launcher;
use crate::device::DeviceFacts;
use crate::{Plan, Result, operation};

impl operation::Problem for problem::Problem {
    type Plan = Plan;

    fn plan(&self, _device: &DeviceFacts) -> Result<Plan> {
        plan::no_kernel()
    }

    fn summary(plan: &Plan) -> Plan {
        *plan
    }

    unsafe fn launch(&self, _plan: &Plan, _workspace: u64, _launcher: &Launcher<'_>) -> Result<()> {
        plan::no_kernel()
    }
}

impl operation::Problem for problem::MergeProblem {
    type Plan = Plan;

    fn plan(&self, _device: &DeviceFacts) -> Result<Plan> {
        plan::no_kernel()
    }

    fn summary(plan: &Plan) -> Plan {
        *plan
    }

    unsafe fn launch(&self, _plan: &Plan, _workspace: u64, _launcher: &Launcher<'_>) -> Result<()> {
        plan::no_kernel()
    }
}
