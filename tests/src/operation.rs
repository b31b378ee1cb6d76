//! What the tests do with any operation: plan it, run it on poisoned memory, and judge the result.

use std::fmt::Debug;

use anyhow::{Context, Result, ensure};
use ferrofuse::reference::Comparison;
use ferrofuse::{Device, Faults, Plan, Status, Stream, ViewMut};

use crate::workspace::Workspace;
use crate::{Outcome, Target, check_all, watch};

/// The description of one call. Its `Debug` text is all that is needed to repeat it.
pub trait Case: Clone + Debug + Send + Sync + 'static {
    /// The input data, on the host.
    type Inputs;
    /// The arguments, on the device.
    type Tensors: Send;
    /// The results, on the host.
    type Outputs: Send;

    /// Decides the data, the layouts and what the workspace holds.
    fn seed(&self) -> u64;

    fn inputs(&self) -> Self::Inputs;

    /// The arguments, with no memory yet.
    fn tensors(&self) -> Self::Tensors;

    /// Stores `inputs` in `tensors`, and poisons the outputs.
    fn upload(&self, stream: &Stream, inputs: &Self::Inputs, tensors: &mut Self::Tensors) -> Outcome;

    /// Builds the call and does `action` with it; see [`act!`](crate::act).
    fn call(&self, tensors: &mut Self::Tensors, action: Action<'_>) -> Result<Plan>;

    /// Reads the results, and checks the guards around them.
    fn download(&self, stream: &Stream, tensors: &Self::Tensors) -> Result<Self::Outputs>;

    /// Compares `outputs` with the reference.
    fn verify(&self, inputs: &Self::Inputs, outputs: &Self::Outputs) -> Outcome;

    /// Fails unless two runs gave the same bits.
    fn same_bits(left: &Self::Outputs, right: &Self::Outputs) -> Outcome;

    fn plan(&self, device: &Device) -> Result<Plan> {
        self.call(&mut self.tensors(), Action::Plan(device))
    }

    /// Runs the case on its own random inputs, and compares with the reference.
    fn check(&self, target: &Target) -> Result<Self::Outputs> {
        self.check_with(target, &self.inputs())
    }

    /// Runs the case on `inputs`, and compares with the reference.
    fn check_with(&self, target: &Target, inputs: &Self::Inputs) -> Result<Self::Outputs> {
        self.watched(target, || {
            let outputs = Loaded::new(self, target, inputs)?.run()?;
            self.verify(inputs, &outputs).map(|()| outputs)
        })
    }

    /// Runs `work` under this case's name: a failure or a hang prints the case and its plan.
    fn watched<T>(&self, target: &Target, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let plan = self.plan(&target.device).with_context(|| format!("planning {self:?}"))?;
        let kernels: Vec<&str> = plan.kernels().map(|kernel| kernel.name()).collect();
        watch::case(
            format!("{self:?} on {kernels:?}, tile {:?}, {} splits", plan.tile(), plan.splits()),
            work,
        )
    }
}

/// What to do with a call once it is built.
pub enum Action<'a> {
    Plan(&'a Device),
    /// Queues it, with the stream's own workspace unless there is one here.
    Run {
        stream: &'a Stream,
        workspace: Option<ViewMut<'a, u8>>,
        status: Option<&'a Status>,
    },
}

impl<'a> Action<'a> {
    pub fn status(&self) -> Option<&'a Status> {
        if let Self::Run { status, .. } = self { *status } else { None }
    }
}

/// Applies each builder method whose argument is `Some`.
#[macro_export]
macro_rules! set {
    ($call:ident $(.$method:ident($value:expr))+) => {
        $(if let Some(value) = $value {
            $call = $call.$method(value);
        })+
    };
}

/// Does an [`Action`] with any of the library's calls, and gives its plan.
#[macro_export]
macro_rules! act {
    ($call:expr, $action:expr) => {{
        let mut call = $call;
        match $action {
            $crate::Action::Plan(device) => Ok(call.plan(device)?),
            $crate::Action::Run { stream, workspace, .. } => {
                match workspace {
                    Some(workspace) => call.run_with(stream, workspace)?,
                    None => call.run(stream)?,
                }
                Ok(call.plan(stream.device())?)
            }
        }
    }};
}

/// A case on the device, with a stream, a workspace and a status word of its own.
pub struct Loaded<C: Case> {
    pub case: C,
    pub stream: Stream,
    pub tensors: C::Tensors,
    workspace: Workspace,
    status: Status,
}

impl<C: Case> Loaded<C> {
    pub fn new(case: &C, target: &Target, inputs: &C::Inputs) -> Result<Self> {
        Self::on(target.stream()?, case, inputs)
    }

    pub fn on(stream: Stream, case: &C, inputs: &C::Inputs) -> Result<Self> {
        let mut tensors = case.tensors();
        case.upload(&stream, inputs, &mut tensors)?;
        let bytes = case.call(&mut tensors, Action::Plan(stream.device()))?.workspace_bytes();
        let (workspace, status) = (Workspace::new(&stream, bytes, case.seed())?, Status::new(&stream)?);
        Ok(Self { case: case.clone(), stream, tensors, workspace, status })
    }

    /// Replaces the inputs in place, and poisons the outputs again.
    pub fn upload(&mut self, inputs: &C::Inputs) -> Outcome {
        self.case.upload(&self.stream, inputs, &mut self.tensors)
    }

    /// Queues the call.
    pub fn launch(&mut self) -> Outcome {
        let (workspace, status) = (Some(self.workspace.view_mut()?), Some(&self.status));
        self.case.call(&mut self.tensors, Action::Run { stream: &self.stream, workspace, status }).map(drop)
    }

    /// Queues the call with no status word, and with the workspace that the stream keeps.
    pub fn launch_bare(&mut self) -> Outcome {
        let action = Action::Run { stream: &self.stream, workspace: None, status: None };
        self.case.call(&mut self.tensors, action).map(drop)
    }

    /// Waits, checks every guard, and gives the results and the bad indices that were reported.
    pub fn finish_with_faults(&mut self) -> Result<(C::Outputs, Faults)> {
        self.stream.synchronize()?;
        self.workspace.check_guards(&self.stream)?;
        Ok((self.case.download(&self.stream, &self.tensors)?, self.status.take(&self.stream)?))
    }

    /// Waits, checks every guard and the status word, and gives the results.
    pub fn finish(&mut self) -> Result<C::Outputs> {
        let (outputs, faults) = self.finish_with_faults()?;
        ensure!(faults.is_empty(), "the indices are good, but the kernel reported {faults:?}");
        Ok(outputs)
    }

    pub fn run(&mut self) -> Result<C::Outputs> {
        self.launch()?;
        self.finish()
    }
}

/// Checks every case against its reference, going on after a failure.
pub fn check_cases<C: Case>(target: &Target, cases: impl IntoIterator<Item = C>) -> Outcome {
    check_all(cases, |case| case.check(target).map(drop))
}

/// Fails, naming the tensor, unless `comparison` passed.
pub fn passes(name: &str, comparison: &Comparison) -> Outcome {
    ensure!(comparison.passed(), "{name}: {comparison}");
    Ok(())
}

/// Fails unless `test` holds for every index below `count`. The error says what the failing ones are.
pub fn every(count: usize, failing_are: &str, test: impl Fn(usize) -> bool) -> Outcome {
    let failing: Vec<usize> = (0..count).filter(|&index| !test(index)).collect();
    let (first, last) = (&failing[..failing.len().min(8)], failing.last());
    ensure!(failing.is_empty(), "{} of {count} {failing_are}: {first:?}, the last {last:?}", failing.len());
    Ok(())
}

/// Fails unless two results are the same, element for element.
pub fn same<T: PartialEq + Debug>(name: &str, left: &[T], right: &[T]) -> Outcome {
    ensure!(left.len() == right.len(), "{name}: {} elements against {}", left.len(), right.len());
    let first = left.iter().zip(right).find(|(left, right)| left != right);
    every(left.len(), "elements differ", |index| left[index] == right[index])
        .with_context(|| format!("{name}, first {first:x?}"))
}
