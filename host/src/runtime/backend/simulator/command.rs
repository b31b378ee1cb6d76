//! Simulated work, kept as data so that a graph can run it again.

use std::sync::Arc;

use ferrofuse_sim::{Chip, Launch, Module};

use super::{Pinned, RowOffsets, convert, order};
use crate::Result;
use crate::runtime::backend::{BackendGraph, LaunchConfig, RawStream};

/// Copies and fills go through the host in pieces of this many bytes.
const PIECE: usize = 1 << 20;

pub(super) enum Command {
    Copy { to: u64, from: u64, bytes: usize },
    FromPinned { to: u64, from: Pinned },
    ToPinned { to: Pinned, from: u64 },
    Fill { to: u64, element: Vec<u8>, count: usize },
    Launch { module: Module, config: LaunchConfig, parameters: Vec<u8>, offsets: Option<RowOffsets> },
}

impl Command {
    pub fn run(&self, chip: &Chip, stream: RawStream) -> Result<()> {
        let stream = order::number(stream);
        let pieces =
            |bytes: usize| (0..bytes).step_by(PIECE).map(move |at| (at as u64, PIECE.min(bytes - at)));
        match self {
            &Self::Copy { to, from, bytes } => {
                let mut piece = vec![0; PIECE.min(bytes)];
                pieces(bytes).try_for_each(|(at, len)| {
                    chip.enqueue_read(stream, from + at, &mut piece[..len])?;
                    chip.enqueue_write(stream, to + at, &piece[..len])
                })
            }
            Self::FromPinned { to, from } => from.read(|bytes| chip.enqueue_write(stream, *to, bytes)),
            Self::ToPinned { to, from } => to.write(|bytes| chip.enqueue_read(stream, *from, bytes)),
            Self::Fill { to, element, count } if element.iter().all(|&byte| byte == element[0]) => {
                chip.enqueue_fill(stream, *to, (count * element.len()) as u64, element[0])
            }
            Self::Fill { to, element, count } => {
                let piece = element.repeat((PIECE / element.len()).min(*count));
                pieces(count * element.len())
                    .try_for_each(|(at, len)| chip.enqueue_write(stream, to + at, &piece[..len]))
            }
            Self::Launch { module, config, parameters, offsets } => {
                let mut launch = Launch::new(config.grid, [config.threads, 1, 1], parameters);
                launch.shared_bytes = config.shared_bytes;
                launch.cluster = config.cluster;
                (launch.stream, launch.dependent) = (stream, config.dependent);
                match chip.enqueue(module, &launch) {
                    Ok(outcome) => {
                        for conflict in outcome.bank_conflicts {
                            eprintln!("bank conflicts in {}: {conflict}", module.name());
                        }
                        Ok(())
                    }
                    Err(error) if offsets.is_some_and(|offsets| offsets.explain(&error, chip, stream)) => {
                        Ok(())
                    }
                    Err(error) => Err(error),
                }
            }
        }
        .map_err(convert)
    }
}

/// A captured graph.
pub(super) struct Recording {
    pub chip: Arc<Chip>,
    pub commands: Vec<Command>,
}

impl BackendGraph for Recording {
    unsafe fn replay(&mut self, stream: RawStream) -> Result<()> {
        // Launches overlap within a graph, but never with work outside it.
        order::end_overlap(&self.chip, stream);
        self.commands.iter().try_for_each(|command| command.run(&self.chip, stream))?;
        order::end_overlap(&self.chip, stream);
        Ok(())
    }
}
