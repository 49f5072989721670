//! Proves without running it that a program stays in its memories, orders its hazards, and ends.

use std::collections::VecDeque;

use fewmul_compiler::integer::MOST_POOL_TAPS;
use fewmul_ir::ops::IntegerProduct;

use crate::{
    architecture::check_array,
    hazards::Hazards,
    isa::{
        Buffer, Core, ENGINES, Engine, Engines, Extents, Instruction, Operation, QUEUE, Region,
        Space, Target, Transfer, VERSION, Window,
    },
};

/// The longest program in which no count of tokens can overflow.
pub const MOST_INSTRUCTIONS: usize = 1 << 22;

/// The first thing that is wrong with a program.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("instruction {index}: {problem}")]
pub struct Flaw {
    /// The instruction's position.
    pub index: usize,
    /// What is wrong with it.
    pub problem: Problem,
}

/// What an instruction does wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    /// It makes no sense there, or on this core.
    #[error("{0}")]
    Illegal(String),
    /// It leaves its memory.
    #[error("it reaches word {} of the {space}, which have {size}", end - 1)]
    OutOfRange {
        /// The memory.
        space: &'static str,
        /// Just past the last word that the instruction reaches.
        end: usize,
        /// The memory's size.
        size: usize,
    },
    /// It may run before or beside another that uses the same words.
    #[error("no token orders it with instruction {other}, which uses the same words")]
    Hazard {
        /// The other instruction's position.
        other: usize,
    },
    /// It never starts.
    #[error("deadlock: it waits for a token from {} that cannot come", <&str>::from(from))]
    Deadlock {
        /// The engine that it waits for.
        from: Engine,
    },
}

/// Checks a program, for the core that it names.
pub fn verify(program: &[Instruction]) -> Result<(), Flaw> {
    let illegal = |index, text: &str| Flaw { index, problem: Problem::Illegal(text.to_owned()) };
    let Some(Operation::Begin(core, extents)) = program.first().map(|first| first.operation) else {
        return Err(illegal(0, "a program starts with begin"));
    };
    let last = program.len() - 1;
    if core.version != VERSION {
        return Err(illegal(0, &format!("version is {}, but must be {VERSION}", core.version)));
    } else if let Err(problem) = check_array(core.pixels, core.channels, core.lanes) {
        return Err(illegal(0, &problem));
    } else if last >= MOST_INSTRUCTIONS {
        return Err(illegal(MOST_INSTRUCTIONS, "the program is too long"));
    } else if program[last].operation != Operation::End {
        return Err(illegal(last, "a program ends with end"));
    }
    let mut held = None;
    for (index, &Instruction { operation, wait, signal }) in program.iter().enumerate() {
        // This comes first, since the other checks rely on the widths to keep their sums from overflowing.
        program[index].check_fields().map_err(|problem| illegal(index, &problem))?;
        let tokens = Engines(wait.0 | signal.0);
        let Some(engine) = operation.engine() else {
            if index != 0 && index != last {
                let problem = "a file has one program, with begin and end at its ends";
                return Err(illegal(index, problem));
            } else if tokens.0 != 0 {
                return Err(illegal(index, "begin and end have no tokens"));
            }
            continue;
        };
        if tokens.iter().any(|other| other == engine as usize) {
            return Err(illegal(index, "an engine needs no token from itself"));
        }
        check_alone(&operation, &core, &extents).map_err(|problem| Flaw { index, problem })?;
        if let Operation::Conv(target, _, filters) = operation {
            if filters.resume && held != Some(target.columns) {
                return Err(illegal(index, "it resumes sums that the last conv has not held"));
            }
            held = filters.hold.then_some(target.columns);
        }
    }
    check_order(program, core.channels)
}

/// Checks what depends on no other instruction.
pub fn check_alone(operation: &Operation, core: &Core, extents: &Extents) -> Result<(), Problem> {
    let require = |holds: bool, text: &str| {
        holds.then_some(()).ok_or_else(|| Problem::Illegal(text.to_owned()))
    };
    let counts =
        |counts: &[usize]| require(!counts.contains(&0), "a count, stride or dilation is 0");
    let transfer = |own: &Transfer| counts(&[own.planes, own.rows, own.words]);
    let results = |own: &Target, engine, stride, neighbours| {
        counts(&[own.planes, own.rows, own.columns, own.column_pitch, own.pixels])?;
        let most = core.most_pixels(engine, [own.column_pitch, stride], neighbours);
        let limit = format!("the lanes and the banks allow {most} pixels in a line");
        require(own.pixels <= most, &limit)?;
        let row = (own.columns - 1) * own.column_pitch + 1;
        let is_apart = (own.rows == 1 || own.row_pitch >= row)
            && (own.planes == 1 || own.plane_pitch >= (own.rows - 1) * own.row_pitch + row);
        require(is_apart, "its rows or planes of results reach into each other")?;
        require(own.low <= own.high, "low is above high")
    };
    let windows = |target: &Target, own: &Window, engine, neighbours| {
        counts(&[own.height, own.width, own.taps(), own.dilation_y, own.dilation_x])?;
        results(target, engine, own.stride_x, neighbours)?;
        let down = target.rows * own.stride_y + own.kernel_y * own.dilation_y;
        let across = (target.columns + core.pixels) * own.stride_x + own.kernel_x * own.dilation_x;
        require(down.max(across) <= 1 << 20, "its windows reach beyond 2^20 positions")
    };
    match operation {
        Operation::Begin(..) | Operation::End => {}
        Operation::Load(own) => transfer(own)?,
        Operation::Save(own) => {
            transfer(own)?;
            let is_map = own.buffer == Buffer::Features && own.region == Region::Activations;
            require(is_map, "only the features can be saved, and only to the activations")?;
        }
        Operation::Conv(target, window, filters) => {
            windows(target, window, Engine::Conv, filters.depthwise)?;
            // POOL may take a stride of 0, with which it repeats a pixel.
            counts(&[filters.depth, window.stride_y, window.stride_x])?;
            let is_partial = filters.hold || filters.resume;
            require(!is_partial || target.lines() == 1, "the array holds the sums of one line")?;
        }
        Operation::Pool(target, window, _) => {
            windows(target, window, Engine::Pool, 0)?;
            require(window.taps() <= MOST_POOL_TAPS, "its sums could overflow")?;
        }
        Operation::Eltwise(target, terms) => {
            results(target, Engine::Eltwise, 1, 0)?;
            let fits = !terms.multiplies || terms.a_multiplier < 1 << IntegerProduct::BITS;
            require(fits, "a product's a_multiplier must be below 2^18")?;
        }
    }
    let accesses = operation.accesses(core.channels);
    for access in &accesses {
        let size = match access.space {
            Space::Buffer(buffer) => core.words(buffer),
            Space::Region(Region::Constants) => extents.constant_words,
            Space::Region(Region::Activations) => extents.activation_words,
        };
        let end = access.block.end();
        if end > size {
            return Err(Problem::OutOfRange { space: access.space.name(), end, size });
        }
        let rows = access.block.axes[0][0].saturating_mul(access.block.axes[1][0]);
        require(rows <= size, "it has more rows than its memory has words")?;
    }
    let Some((last, reads)) = accesses.split_last() else { return Ok(()) };
    let overlaps = last.writes && reads.iter().any(|read| read.conflicts_with(last));
    require(!overlaps, "it overwrites its own operand")
}

/// For each engine, the position of the last instruction that is known to be complete.
type Clock = [usize; ENGINES];

/// Plays the queues and the tokens through. Each engine only ever waits for its own next instruction,
/// so one order of events shows a deadlock if any does, and pairs the same tokens as any other.
fn check_order(program: &[Instruction], channels: usize) -> Result<(), Flaw> {
    let engine_of = |index: usize| program[index].operation.engine().map(|own| own as usize);
    let mut queues: [VecDeque<usize>; ENGINES] = Default::default();
    let mut tokens: [[VecDeque<Clock>; ENGINES]; ENGINES] = Default::default();
    let (mut clocks, mut hazards, mut next) = ([Clock::default(); ENGINES], Hazards::default(), 1);
    let mut hazard = None;
    loop {
        while let Some(engine) = engine_of(next).filter(|&engine| queues[engine].len() < QUEUE) {
            queues[engine].push_back(next);
            next += 1;
        }
        let heads = || (0..ENGINES).filter_map(|engine| Some((*queues[engine].front()?, engine)));
        let lacks = |(index, engine): (usize, usize)| {
            program[index].wait.iter().find(|&from| tokens[from][engine].is_empty())
        };
        let Some((index, engine)) = heads().filter(|&head| lacks(head).is_none()).min() else {
            let stuck = |head: (usize, usize)| Some((head.0, Engine::from_repr(lacks(head)?)?));
            return match heads().min().and_then(stuck) {
                Some((index, from)) => Err(Flaw { index, problem: Problem::Deadlock { from } }),
                None => hazard.map_or(Ok(()), Err),
            };
        };
        queues[engine].pop_front();
        let Instruction { operation, wait, signal } = &program[index];
        let clock = &mut clocks[engine];
        for token in wait.iter().filter_map(|from| tokens[from][engine].pop_front()) {
            *clock = std::array::from_fn(|i| clock[i].max(token[i]));
        }
        clock[engine] = index;
        let is_unordered = |&other: &usize| engine_of(other).is_some_and(|own| clock[own] < other);
        let other =
            hazards.record(index, &operation.accesses(channels)).into_iter().find(is_unordered);
        hazard = hazard.or(other.map(|other| Flaw { index, problem: Problem::Hazard { other } }));
        signal.iter().for_each(|to| tokens[engine][to].push_back(*clock));
    }
}
