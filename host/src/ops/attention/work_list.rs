//! A work list that outlives one call: the public type, and the checks that keep its use safe.
//!
//! The kernels trust a list's items to lie within their tensors and their workspace. So a list's bounds and layout are
//! fixed when it is made, its memory starts as an empty list, and only `attention_prepare` writes items into it.
//! Whatever it holds, even after an old graph was replayed, is then within bounds for every call that accepts it.

use super::lists::{ListAddresses, Lists, TICKET_BYTES};
use super::plan::Plan;
use super::problem::{Keys, Problem};
use super::{Attention, check};
use crate::ops::operation::{self, Call};
use crate::runtime::backend::Launcher;
use crate::runtime::device::DeviceFacts;
use crate::runtime::memory::{Arguments, Region};
use crate::{ArgumentKind, Buffer, Error, Result, Stream};

/// How a batch of uneven sequences is divided among the GPU's thread blocks.
///
/// An [`Attention`] call on such a batch first launches a kernel that works this out from the lengths on the device.
/// All layers of a model have the same lengths, so they can share the result: [`update`](Self::update) one list at each
/// step, and [give it](Attention::work_list) to every layer's call. If the calls need no list, an update launches
/// nothing.
///
/// ```
/// use ferrofuse::{Attention, Buffer, Device, SimulatorOptions, WorkList, f16};
///
/// let stream = Device::simulator(SimulatorOptions::new()).stream()?;
/// let q = Buffer::<f16>::zeros(&stream, &[3, 4, 64])?;
/// let cache = Buffer::<f16>::zeros(&stream, &[2, 32, 2, 64])?;
/// let offsets = Buffer::from_slice(&stream, &[0, 1, 3], &[3])?;
/// let lens = Buffer::from_slice(&stream, &[30, 2], &[2])?;
/// let mut out = Buffer::zeros(&stream, q.shape())?;
///
/// let call = Attention::new(&q, &cache, &cache, &mut out).q_offsets(&offsets).kv_lens(&lens);
/// let mut list = WorkList::new(&stream, &call)?;
/// list.update(&stream, &call)?;
/// for _layer in 0..2 {
///     let call = Attention::new(&q, &cache, &cache, &mut out).q_offsets(&offsets).kv_lens(&lens);
///     call.work_list(&mut list).run(&stream)?;
/// }
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Debug)]
pub struct WorkList {
    items: Buffer<u8>,
    tickets: Buffer<u8>,
    purpose: Purpose,
}

/// The calls that a list serves.
#[derive(Debug)]
struct Purpose {
    /// The call that it was made for, unless that had no output.
    problem: Option<Problem>,
    /// Absent if such calls have a static schedule.
    layout: Option<Lists>,
    /// The addresses of the lengths and offsets that its last update read.
    sources: Option<[Option<u64>; 3]>,
}

/// A list that is lent to a call.
#[derive(Debug)]
pub(super) struct Lent<'a> {
    pub items: Region<'a>,
    pub tickets: Region<'a>,
    purpose: &'a Purpose,
}

/// What a problem knows of the list that it was given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GivenList {
    pub(super) addresses: ListAddresses,
    layout: Option<Lists>,
}

impl WorkList {
    /// Allocates a list for calls like `call`, whose views may be [placeholders](crate::View::placeholder).
    ///
    /// The list serves only calls that agree with this one in their element type, heads and head size, their numbers
    /// of sequences and of ragged tokens, the kind of cache and its page size, their bounds on the lengths, their
    /// mask, their splits and their batch invariance. Layers with different windows need a list each.
    ///
    /// # Errors
    /// Those of the call, and [`Error::Capture`] while `stream` is being captured: make the list before that.
    pub fn new(stream: &Stream, call: &Attention<'_>) -> Result<Self> {
        // A capture would only record the fills, and leave the list holding whatever its memory held.
        stream.refuse_in_capture("make a work list")?;
        let problem = call.check_without_list()?;
        let layout =
            operation::Problem::plan(&problem, &stream.device().facts)?.and_then(|plan| plan.main.lists);
        let items = Buffer::zeros(stream, &[layout.map_or(0, |layout| layout.item_bytes as usize)])?;
        let tickets = Buffer::zeros(stream, &[TICKET_BYTES as usize])?;
        Ok(Self { items, tickets, purpose: Purpose { problem, layout, sources: None } })
    }

    /// Queues rebuilding the list from the lengths and offsets of `call`. Bad ones are reported in its
    /// [status](Attention::status). Its other views are not touched, and may be placeholders.
    ///
    /// Update the list whenever the lengths or offsets have changed. Until then, calls that use it stay within their
    /// tensors, but may work with either the old values or the new. An update never allocates or waits, and can be
    /// captured in a graph. It then takes effect only when the graph is replayed, and before its first update has run a
    /// list is empty, so a call that uses it may leave its output unwritten.
    pub fn update(&mut self, stream: &Stream, call: &Attention<'_>) -> Result<()> {
        let (problem, list) = (call.check_without_list()?, self.lend());
        let given =
            |problem: Problem| list.admit(&problem).map(|list| Problem { work_list: Some(list), ..problem });
        let Some(problem) = problem.map(given).transpose()? else { return Ok(()) };
        operation::run(&Update { call, list: &list, problem: UpdateProblem(problem) }, stream, None)?;
        self.purpose.sources = Some(problem.length_addresses());
        Ok(())
    }

    pub(super) fn lend(&mut self) -> Lent<'_> {
        Lent {
            items: self.items.view_mut().region,
            tickets: self.tickets.view_mut().region,
            purpose: &self.purpose,
        }
    }
}

fn refuse(found: impl std::fmt::Display, rule: &str) -> Error {
    ArgumentKind::Value.error("work_list", found, rule)
}

const SAME_CALLS_RULE: &str = "a work list serves only calls like the one given to `WorkList::new`";

impl Lent<'_> {
    /// Checks that the list was made for calls like `problem`.
    fn admit(&self, problem: &Problem) -> Result<GivenList> {
        match self.purpose.problem.as_ref().map_or(Some("number of queries"), |own| own.difference(problem)) {
            Some(what) => Err(refuse(format!("was made for another {what}"), SAME_CALLS_RULE)),
            None => Ok(GivenList {
                addresses: ListAddresses { items: self.items.address, tickets: self.tickets.address },
                layout: self.purpose.layout,
            }),
        }
    }

    /// Checks that a call may take its work from the list.
    pub fn check(&self, problem: &Problem) -> Result<GivenList> {
        let given = self.admit(problem)?;
        let rule = "`WorkList::update` must first read this call's `q_offsets`, `kv_offsets` and `kv_lens`";
        match self.purpose.sources {
            None => Err(refuse("was never updated", rule)),
            Some(sources) if sources != problem.length_addresses() => {
                Err(refuse("was updated from other tensors", rule))
            }
            Some(_) => Ok(given),
        }
    }
}

impl GivenList {
    /// Checks that the list is laid out as a plan needs it. The device, or a stride, can change the choice of kernel.
    pub(super) fn check_layout(&self, needed: Option<&Lists>) -> Result<()> {
        if self.layout.as_ref() == needed {
            return Ok(());
        }
        Err(refuse("was made for another device, or for other kernels", SAME_CALLS_RULE))
    }
}

impl Problem {
    /// The first thing that a work list depends on in which the two differ.
    fn difference(&self, other: &Self) -> Option<&'static str> {
        let heads = |p: &Self| (p.q_heads, p.kv_heads);
        let ragged_queries = |p: &Self| p.q_offsets.map(|offsets| offsets.total);
        let cache = |p: &Self| {
            let size = match p.keys {
                Keys::Dense { .. } => (None, None),
                Keys::Ragged { offsets, .. } => (Some(offsets.total), None),
                Keys::Paged { pages, .. } => (None, Some(pages.size)),
            };
            (size, p.keys.length_addresses().map(|address| address.is_some()), p.is_fp8())
        };
        let differences = [
            ("element type", self.dtype != other.dtype),
            ("number of heads", heads(self) != heads(other)),
            ("head size", (self.head_dim, self.v_head_dim) != (other.head_dim, other.v_head_dim)),
            ("number of sequences", self.batch != other.batch),
            ("number of queries", ragged_queries(self) != ragged_queries(other)),
            ("kind or size of cache", cache(self) != cache(other)),
            ("bound on queries", self.max_q_len != other.max_q_len),
            ("bound on keys", self.max_kv_len != other.max_kv_len),
            ("mask", (self.window(), self.is_extended()) != (other.window(), other.is_extended())),
            ("number of splits", self.splits != other.splits),
            ("setting of `batch_invariant`", self.batch_invariant != other.batch_invariant),
        ];
        differences.into_iter().find_map(|(what, differs)| differs.then_some(what))
    }

    /// Where the queries' offsets are, and the keys' offsets and lengths.
    fn length_addresses(&self) -> [Option<u64>; 3] {
        let [kv_offsets, kv_lens] = self.keys.length_addresses();
        [self.q_offsets.map(|offsets| offsets.address), kv_offsets, kv_lens]
    }
}

/// The call that rebuilds a list.
struct Update<'a> {
    call: &'a Attention<'a>,
    list: &'a Lent<'a>,
    problem: UpdateProblem,
}

/// A problem that was given a list, of which only `attention_prepare` is to run.
#[derive(Clone, Copy)]
struct UpdateProblem(Problem);

impl Call for Update<'_> {
    type Problem = UpdateProblem;

    fn arguments(&self) -> Arguments<'_> {
        let mut all =
            Arguments::of(&[self.list.items.output("work_list"), self.list.tickets.output("work_list")]);
        all.add(&check::length_arguments(&self.call.options));
        all
    }

    fn check(&self) -> Result<Option<UpdateProblem>> {
        Ok(Some(self.problem))
    }
}

impl operation::Problem for UpdateProblem {
    type Plan = Plan;

    fn plan(&self, device: &DeviceFacts) -> Result<Plan> {
        self.0.plan(device)
    }

    fn summary(plan: &Plan) -> crate::Plan {
        crate::Plan::launching([plan.main.lists.map(|_| plan.prepare_kernel().untyped())])
    }

    unsafe fn launch(&self, plan: &Plan, _: u64, launcher: &Launcher<'_>) -> Result<()> {
        let (Some(layout), Some(list)) = (&plan.main.lists, &self.0.work_list) else { return Ok(()) };
        // SAFETY: the caller's promise covers the lengths, the status and the list, which planning found to have
        // this layout.
        unsafe { self.0.launch_prepare(plan, layout, list.addresses, launcher) }
    }
}
