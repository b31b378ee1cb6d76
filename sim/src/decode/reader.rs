//! Hands out one statement's modifiers and operands, and notices any that are left over.

use std::collections::HashMap;

use super::slots;
use crate::numeric::Half;
use crate::program::{
    Address, Instruction, Members, Op, Ordering, Pair, Predicate, Preset, SINK, Slot, Space, ZERO, window,
};
use crate::syntax::{Home, Operand, Source, Statement};

/// The error is the reason why the statement cannot be run.
pub type Decoded<T> = Result<T, String>;

pub const UNKNOWN: &str = "unknown instruction";

/// An integer or untyped-bits type. A predicate has one bit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Int {
    pub bits: u32,
    pub signed: bool,
}

impl Int {
    /// Widens the low bits by sign or by zeros. Bits of a slot above its value's type may hold anything.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let sign = u64::from(self.signed) << (self.bits - 1);
        ((value & (u64::MAX >> (64 - self.bits))) ^ sign).wrapping_sub(sign)
    }

    /// A number that orders as the value does.
    #[inline(always)]
    pub fn rank(self, value: u64) -> i64 {
        (self.extend(value) ^ u64::from(!self.signed) << 63) as i64
    }

    /// The value itself.
    pub fn exact(self, value: u64) -> i128 {
        if self.signed { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Int(Int),
    F32,
    F64,
    Half(Half),
    HalfPair(Half),
    E4m3Pair,
}

impl Type {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Int(Int { bits: 1, signed: false }),
            "f32" => Self::F32,
            "f64" => Self::F64,
            "f16" => Self::Half(Half::F16),
            "bf16" => Self::Half(Half::Bf16),
            "f16x2" => Self::HalfPair(Half::F16),
            "bf16x2" => Self::HalfPair(Half::Bf16),
            "e4m3x2" => Self::E4m3Pair,
            _ => {
                let bits = name.strip_prefix(['b', 'u', 's'])?.parse().ok();
                Self::Int(Int {
                    bits: bits.filter(|b| matches!(b, 8 | 16 | 32 | 64))?,
                    signed: name.starts_with('s'),
                })
            }
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Int(int) => int.bits,
            Self::Half(_) | Self::E4m3Pair => 16,
            Self::F32 | Self::HalfPair(_) => 32,
            Self::F64 => 64,
        }
    }
}

/// The slots of a kernel's registers, constants and special registers.
pub struct Slots {
    registers: Vec<Pair>,
    register_bits: Vec<u8>,
    count: Slot,
    presets: HashMap<Preset, Slot>,
    dynamic_shared_offset: u32,
}

impl Slots {
    pub fn new(source: &Source<'_>) -> Self {
        let (registers, count) = slots::assign(source);
        let presets = HashMap::from([(Preset::Constant(0), ZERO)]);
        Self {
            registers,
            register_bits: source.register_bits.clone(),
            count,
            presets,
            dynamic_shared_offset: source.header.static_shared_bytes,
        }
    }

    pub fn finish(self) -> (usize, Vec<(Slot, Preset)>) {
        (self.count as usize, self.presets.into_iter().map(|(preset, slot)| (slot, preset)).collect())
    }

    fn preset(&mut self, preset: Preset) -> Slot {
        *self.presets.entry(preset).or_insert_with(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

fn special_register(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
    let axis = ["x", "y", "z"].iter().position(|&letter| letter == axis)?;
    Some(match name {
        "%tid" => Preset::Thread(axis),
        "%ntid" => Preset::BlockSize(axis),
        "%ctaid" => Preset::Block(axis),
        "%nctaid" => Preset::GridSize(axis),
        "%clusterid" => Preset::Cluster(axis),
        "%nclusterid" => Preset::Clusters(axis),
        "%cluster_ctaid" if axis > 0 => Preset::Constant(0),
        "%cluster_nctaid" if axis > 0 => Preset::Constant(1),
        "%cluster_ctarank" | "%cluster_ctaid" => Preset::Rank,
        "%cluster_nctarank" | "%cluster_nctaid" => Preset::ClusterSize,
        "%laneid" => Preset::Lane,
        "%lanemask_lt" => Preset::LanesBelow,
        "%warpid" => Preset::Warp,
        "%smid" => Preset::Sm,
        "%nsmid" => Preset::SmCount,
        "%dynamic_smem_size" => Preset::DynamicSharedBytes,
        "WARP_SZ" => Preset::Constant(32),
        _ => return None,
    })
}

/// The address of a variable that is not in shared memory.
pub fn fixed_address(operand: &Operand<'_>) -> Option<u64> {
    match *operand {
        Operand::Variable(Home::Parameter, offset) => Some(window::PARAMETER + u64::from(offset)),
        Operand::Variable(Home::Local, offset) => Some(window::LOCAL + u64::from(offset)),
        Operand::Variable(Home::Constant, offset) => Some(window::CONSTANT + u64::from(offset)),
        _ => None,
    }
}

pub struct Reader<'a> {
    /// The opcode up to its first dot.
    pub name: &'a str,
    pub statement: &'a Statement<'a>,
    pub members: Members,
    modifiers: Vec<&'a str>,
    operands: &'a [Operand<'a>],
    slots: &'a mut Slots,
    double: bool,
}

impl<'a> Reader<'a> {
    pub fn new(statement: &'a Statement<'a>, slots: &'a mut Slots) -> Self {
        let mut parts = statement.opcode.split('.');
        let (name, modifiers) = (parts.next().unwrap_or_default(), parts.collect::<Vec<_>>());
        let double = modifiers.last() == Some(&"f64");
        Self {
            name,
            statement,
            members: Members::Any,
            modifiers,
            operands: &statement.operands,
            slots,
            double,
        }
    }

    pub fn finish(mut self, op: Op) -> Decoded<Instruction> {
        if let Some(modifier) = self.modifiers.first() {
            return Err(format!("unknown modifier `.{modifier}`"));
        }
        if !self.operands.is_empty() {
            return Err("too many operands".into());
        }
        let guard = self.statement.guard.as_ref().map(|guard| self.predicate_of(guard)).transpose()?;
        Ok(Instruction { op, guard, members: self.members })
    }

    /// Takes the first modifier that `meaning` knows.
    pub fn modifier<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, found) = self.modifiers.iter().enumerate().find_map(|(i, m)| Some((i, meaning(m)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    /// Takes a modifier if it is there.
    pub fn has(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|modifier| names.contains(&modifier).then_some(modifier))
    }

    pub fn choice<T: Copy>(&mut self, table: &[(&str, T)]) -> Option<T> {
        self.modifier(|modifier| table.iter().find(|(name, _)| *name == modifier).map(|&(_, value)| value))
    }

    /// Takes modifiers that make no difference here.
    pub fn ignore(&mut self, names: &[&str]) {
        self.modifiers.retain(|modifier| !names.contains(modifier));
    }

    /// Takes the modifiers for memory order and scope.
    pub fn ignore_ordering(&mut self) {
        self.ignore(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        self.ignore(&["cta", "cluster", "gpu", "gl", "sys"]);
    }

    /// Takes the modifiers for memory order and scope. Atomics and fences are strong without any.
    pub fn ordering(&mut self) -> Ordering {
        let (local, order) =
            (self.has("cta"), self.one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel"]));
        self.ignore_ordering();
        let is_fence = matches!(self.name, "fence" | "membar");
        Ordering {
            strong: !local && (order.is_some() || is_fence || matches!(self.name, "atom" | "red")),
            releases: !local && order.map_or(is_fence, |order| matches!(order, "release" | "acq_rel")),
        }
    }

    /// Takes everything, for an instruction that only affects speed.
    pub fn hint(&mut self) -> Op {
        self.modifiers.clear();
        self.operands = &[];
        Op::Nothing
    }

    pub fn is_float(&self) -> bool {
        self.modifiers.iter().any(|modifier| !matches!(Type::named(modifier), None | Some(Type::Int(_))))
    }

    /// Takes the first type among the modifiers.
    pub fn ty(&mut self) -> Decoded<Type> {
        self.modifier(Type::named).ok_or_else(|| UNKNOWN.into())
    }

    pub fn int(&mut self) -> Decoded<Int> {
        if let Type::Int(int) = self.ty()? { Ok(int) } else { Err("it needs an integer type".into()) }
    }

    pub fn space(&mut self) -> Space {
        self.modifier(|modifier| match modifier {
            "global" => Some(Space::Global),
            "shared" | "shared::cta" => Some(Space::Shared),
            "shared::cluster" => Some(Space::ClusterShared),
            "param" | "param::entry" | "param::func" | "local" | "const" => Some(Space::Private),
            _ => None,
        })
        .unwrap_or(Space::Generic)
    }

    pub fn peek(&self) -> Option<&'a Operand<'a>> {
        self.operands.first()
    }

    pub fn operand(&mut self) -> Decoded<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| "too few operands".into())
    }

    pub fn last_operand(&mut self) -> Decoded<&'a Operand<'a>> {
        self.operands.split_off_last().ok_or_else(|| "too few operands".into())
    }

    /// The items of the next operand, which is one item unless it is a list.
    pub fn list(&mut self) -> Decoded<&'a [Operand<'a>]> {
        Ok(match self.operand()? {
            Operand::List(items) => items,
            single => std::slice::from_ref(single),
        })
    }

    pub fn constant(&mut self, value: u64) -> Pair {
        [value as u32, (value >> 32) as u32].map(|word| self.slots.preset(Preset::Constant(word)))
    }

    fn source_of(&mut self, operand: &Operand<'_>) -> Decoded<Pair> {
        let preset = match *operand {
            Operand::Register(register) => return Ok(self.slots.registers[register]),
            Operand::Bits(bits) => return Ok(self.constant(bits)),
            Operand::Decimal(value) if self.double => return Ok(self.constant(value.to_bits())),
            Operand::Decimal(value) => Preset::Constant((value as f32).to_bits()),
            Operand::Variable(Home::Shared, offset) => Preset::SharedAddress(offset),
            Operand::Variable(Home::DynamicShared, _) => {
                Preset::SharedAddress(self.slots.dynamic_shared_offset)
            }
            Operand::Name(name) => special_register(name).ok_or_else(|| format!("unknown name `{name}`"))?,
            _ => return Ok(self.constant(fixed_address(operand).ok_or("an operand has the wrong form")?)),
        };
        Ok([self.slots.preset(preset), ZERO])
    }

    pub fn source(&mut self) -> Decoded<Pair> {
        let operand = self.operand()?;
        self.source_of(operand)
    }

    /// A source of at most 32 bits.
    pub fn word(&mut self) -> Decoded<Slot> {
        Ok(self.source()?[0])
    }

    pub fn optional_word(&mut self) -> Decoded<Option<Slot>> {
        self.peek().map(|_| self.word()).transpose()
    }

    /// A vector of sources.
    pub fn sources(&mut self) -> Decoded<Vec<Pair>> {
        self.list()?.iter().map(|item| self.source_of(item)).collect()
    }

    /// A vector of results.
    pub fn results(&mut self) -> Decoded<Vec<Pair>> {
        let result = |item: &Operand<'_>, slots: &Slots| match *item {
            Operand::Register(register) => Ok(slots.registers[register].map(|slot| slot.max(SINK))),
            Operand::Name("_") => Ok([SINK; 2]),
            _ => Err("a result must be a declared register".into()),
        };
        self.list()?.iter().map(|item| result(item, self.slots)).collect()
    }

    pub fn result(&mut self) -> Decoded<Pair> {
        let [result] = self.results()?[..] else { return Err("it has one result".into()) };
        Ok(result)
    }

    /// A narrow result, or two as `a|b`.
    pub fn two_results(&mut self) -> Decoded<Pair> {
        match self.results()?[..] {
            [[a, _]] => Ok([a, SINK]),
            [[a, _], [b, _]] => Ok([a, b]),
            _ => Err("it has one or two results".into()),
        }
    }

    pub fn immediate(&mut self) -> Decoded<u32> {
        if let Operand::Bits(bits) = self.operand()? {
            Ok(*bits as u32)
        } else {
            Err("it needs a constant".into())
        }
    }

    pub fn predicate_of(&mut self, operand: &Operand<'_>) -> Decoded<Predicate> {
        match operand {
            Operand::Not(inner) => Ok(Predicate { slot: self.source_of(inner)?[0], negated: true }),
            _ => Ok(Predicate { slot: self.source_of(operand)?[0], negated: false }),
        }
    }

    pub fn predicate(&mut self) -> Decoded<Predicate> {
        let operand = self.operand()?;
        self.predicate_of(operand)
    }

    /// Whether the next operand is a register that was declared as a predicate.
    pub fn next_is_predicate(&self) -> bool {
        matches!(self.peek(), Some(&Operand::Register(register)) if self.slots.register_bits[register] == 1)
    }

    pub fn address(&mut self, space: Space) -> Decoded<Address> {
        Ok(self.address_and_coordinates(space)?.0)
    }

    pub fn address_and_coordinates(&mut self, space: Space) -> Decoded<(Address, Vec<Slot>)> {
        let Operand::Address { base, offset, coordinates } = self.operand()? else {
            return Err("it needs an address in brackets".into());
        };
        let address = Address { space, base: self.source_of(base)?, offset: *offset };
        Ok((address, coordinates.iter().map(|item| Ok(self.source_of(item)?[0])).collect::<Decoded<_>>()?))
    }
}
