//! The order that streams, events and the host give to launches, copies and fills.
//!
//! Work is numbered as it is queued, and stays pending until the host has waited for it. New work is compared with
//! all pending work that is not known to be over when it starts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{Footprint, Work};
use crate::Error;

/// A stream forgets its oldest work beyond this many accesses, so that a host which never waits needs no more
/// memory than one which does.
const MAX_PENDING_ACCESSES: usize = 1 << 19;
/// What a piece of work counts for besides its accesses.
const WORK_WEIGHT: usize = 32;

/// A point in a stream's work, from [`Chip::record`](crate::Chip::record).
#[derive(Clone, Debug, Default)]
pub struct Event(
    /// For each stream, the number up to which its work is over.
    BTreeMap<usize, u64>,
);

impl Event {
    fn on(&self, stream: usize) -> u64 {
        self.0.get(&stream).copied().unwrap_or(0)
    }
}

/// What a launch did about `griddepcontrol.wait`.
#[derive(Clone, Copy, Default)]
pub struct Waits {
    /// Some block waited, so the launch cannot end before the one ahead.
    pub before_end: bool,
    /// Some block waited before it triggered or exited, so the next launch cannot start before then either.
    pub before_trigger: bool,
}

/// How new work is ordered.
#[derive(Clone, Copy, Default)]
pub struct Order {
    pub stream: usize,
    /// Whether the host waits for it. Only a dependent launch on its stream can then overlap it.
    pub blocking: bool,
    /// `Some` for a launch.
    pub waits: Option<Waits>,
    /// Whether it may start once every block of the launch ahead has triggered or exited.
    pub dependent: bool,
}

struct Pending {
    number: u64,
    blocking: bool,
    work: Work,
}

/// Why a launch may still be running when the next dependent launch starts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Overlap {
    /// It is the launch ahead.
    Ahead,
    /// A launch between them triggers before it waits.
    EarlyTrigger,
    /// A launch between them never waits, so not even the dependent launch's own wait covers it.
    NoWait,
}

impl Overlap {
    fn reason(self) -> &'static str {
        match self {
            Self::Ahead => "a dependent launch overlaps the launch ahead until its `griddepcontrol.wait`",
            Self::EarlyTrigger => {
                "a launch between them triggers its dependents before its own `griddepcontrol.wait`"
            }
            Self::NoWait => "a dependent launch between them never executes `griddepcontrol.wait`",
        }
    }
}

#[derive(Default)]
struct Queue {
    pending: VecDeque<Arc<Pending>>,
    /// The sum of the weights of `pending`.
    weight: usize,
    /// The events that it has waited for.
    awaited: Event,
    /// The launches that a dependent launch would overlap, the latest last.
    running: Vec<(Arc<Pending>, Overlap)>,
}

impl Pending {
    fn weight(&self) -> usize {
        self.work.footprint.len() + WORK_WEIGHT
    }
}

impl Queue {
    /// Forgets work up to this number, and any that is beyond the limit.
    fn retire(&mut self, number: u64) {
        while let Some(oldest) = self.pending.front()
            && (oldest.number <= number || self.weight > MAX_PENDING_ACCESSES && self.pending.len() > 1)
        {
            self.weight -= oldest.weight();
            self.pending.pop_front();
        }
        let oldest = self.pending.front().map_or(u64::MAX, |pending| pending.number);
        self.running.retain(|(launch, _)| launch.number >= oldest);
    }

    /// Compares a dependent launch with the launches that it overlaps.
    fn check_overlap(&self, work: &Work) -> Result<(), Error> {
        let mut early: Option<Footprint> = None;
        self.running.iter().rev().try_for_each(|(launch, overlap)| {
            let exposed = match overlap {
                Overlap::NoWait => &work.footprint,
                _ => early.get_or_insert_with(|| work.footprint.before_wait()),
            };
            let conflict = exposed.conflict_with(&launch.work.footprint);
            conflict.map_or(Ok(()), |conflict| Err(work.race(&launch.work, &conflict, overlap.reason())))
        })
    }

    /// Works out which earlier launches outlast the start of a dependent launch that did `waits`.
    fn pass_on(&mut self, waits: Waits) {
        self.running.retain_mut(|(_, overlap)| {
            let covered = waits.before_end && *overlap != Overlap::NoWait;
            *overlap = if covered { Overlap::EarlyTrigger } else { Overlap::NoWait };
            !(covered && waits.before_trigger)
        });
    }
}

/// The pending work of every stream.
#[derive(Default)]
pub struct Streams {
    queues: BTreeMap<usize, Queue>,
    /// The number of the latest work on any stream.
    latest: u64,
}

impl Streams {
    /// Queues work that has just run. Work that races is left out, and nothing overlaps across it.
    pub fn add(&mut self, work: Work, order: Order) -> Result<(), Error> {
        let mut queue = self.queues.remove(&order.stream).unwrap_or_default();
        let awaited = queue.awaited.on(order.stream);
        queue.running.retain(|(launch, _)| order.dependent && launch.number > awaited);
        let mut checked = queue.check_overlap(&work);
        if !order.blocking {
            let reason = |other| format!("no event orders stream {} after stream {other}", order.stream);
            checked = checked.and_then(|()| self.check_pending(&work, &queue.awaited, reason));
        }
        if checked.is_ok() {
            self.latest += 1;
            let pending = Arc::new(Pending { number: self.latest, blocking: order.blocking, work });
            if let Some(waits) = order.waits {
                queue.pass_on(waits);
                queue.running.push((pending.clone(), Overlap::Ahead));
            }
            queue.weight += pending.weight();
            queue.pending.push_back(pending);
            queue.retire(0);
        } else {
            queue.running.clear();
        }
        self.queues.insert(order.stream, queue);
        checked
    }

    /// Compares `work` with all pending work that comes after `awaited`.
    pub fn check_pending(
        &self,
        work: &Work,
        awaited: &Event,
        reason: impl Fn(usize) -> String,
    ) -> Result<(), Error> {
        for (&stream, queue) in &self.queues {
            let over = awaited.on(stream);
            let unordered = queue.pending.iter().rev().take_while(|pending| pending.number > over);
            for other in unordered.filter(|pending| !pending.blocking) {
                if let Some(conflict) = work.footprint.conflict_with(&other.work.footprint) {
                    return Err(work.race(&other.work, &conflict, &reason(stream)));
                }
            }
        }
        Ok(())
    }

    pub fn record(&self, stream: usize) -> Event {
        let mut event = self.queues.get(&stream).map(|queue| queue.awaited.clone()).unwrap_or_default();
        event.0.insert(stream, self.latest);
        event
    }

    pub fn wait(&mut self, stream: usize, event: &Event) {
        let awaited = &mut self.queues.entry(stream).or_default().awaited;
        for (&other, &number) in &event.0 {
            awaited.0.insert(other, number.max(awaited.on(other)));
        }
    }

    /// The host waits for `event`.
    pub fn synchronize(&mut self, event: &Event) {
        self.queues.iter_mut().for_each(|(&stream, queue)| queue.retire(event.on(stream)));
        let oldest: BTreeMap<usize, u64> = (self.queues.iter())
            .filter_map(|(&stream, queue)| Some((stream, queue.pending.front()?.number)))
            .collect();
        // Streams come and go, so each is kept only while it has, or follows, pending work.
        self.queues.retain(|_, queue| {
            queue.awaited.0.retain(|other, number| oldest.get(other).is_some_and(|oldest| oldest <= number));
            !(queue.pending.is_empty() && queue.awaited.0.is_empty())
        });
    }

    /// The host waits for every stream.
    pub fn synchronize_all(&mut self) {
        self.queues.clear();
    }
}
