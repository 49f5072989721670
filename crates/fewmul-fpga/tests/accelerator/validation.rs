use fewmul_fpga::{
    Problem, Runtime, Simulator,
    isa::{self, Engine, Engines, Extents, Instruction, Operation, Target, Window},
    verify,
};

use crate::common::*;

fn compiled(seeds: std::ops::Range<u64>) -> Vec<Vec<Instruction>> {
    let fpga = simulated(&architecture(SMALL));
    let plans = seeds.map(|seed| sample(seed).plan(&fpga, &goal(seed)).unwrap());
    plans
        .flat_map(|plan| Vec::from_iter(programs(&plan).map(|own| own.instructions().to_vec())))
        .collect()
}

/// Each token of a program, as the positions of its giver and its taker.
fn tokens(program: &[Instruction]) -> Vec<[usize; 2]> {
    let on = |engine: Engine, other: Engine, set: fn(&Instruction) -> Engines| {
        let has = move |own: &Instruction| {
            own.operation.engine() == Some(engine) && set(own).iter().any(|i| i == other as usize)
        };
        (0..program.len()).filter(move |&at| has(&program[at]))
    };
    let engines = || (0..).map_while(Engine::from_repr);
    let pairs = engines().flat_map(|from| engines().map(move |to| (from, to)));
    pairs
        .flat_map(|(from, to)| {
            on(from, to, |own| own.signal).zip(on(to, from, |own| own.wait)).map(Into::into)
        })
        .collect()
}

fn without(
    program: &[Instruction],
    [giver, taker]: [usize; 2],
    [signal, wait]: [bool; 2],
) -> Vec<Instruction> {
    let mut program = program.to_vec();
    let [from, to] = [giver, taker].map(|at| program[at].operation.engine().unwrap() as usize);
    program[giver].signal.0 &= !(u8::from(signal) << to);
    program[taker].wait.0 &= !(u8::from(wait) << from);
    program
}

#[test]
fn text_and_bytes_round_trip() {
    for program in compiled(0..40) {
        let text: String = program.iter().map(|own| format!("  {own} ; a comment\r\n\n")).collect();
        assert_eq!(assembled(&text), program);
        assert_eq!(isa::decode(&isa::encode(&program)).unwrap(), program);
    }
}

#[test]
fn any_bytes_that_decode_have_a_text_and_never_upset_the_verifier() {
    let (mut random, mut decoded) = (fastrand::Rng::with_seed(0), 0);
    for program in compiled(0..30) {
        for _ in 0..40 {
            let mut bytes = isa::encode(&program);
            let at = random.usize(..program.len()) * isa::BYTES;
            (0..random.usize(1..6)).for_each(|_| bytes[at + random.usize(..40)] ^= random.u8(..));
            let Ok(program) = isa::decode(&bytes) else { continue };
            let text: String = program.iter().map(|own| format!("{own}\n")).collect();
            assert_eq!(isa::encode(&assembled(&text)), bytes);
            decoded += usize::from(verify(&program).is_err());
        }
    }
    assert!(decoded > 200, "{decoded}");
}

#[test]
fn an_error_in_the_text_names_its_line_and_word() {
    for (text, message) in [
        ("end\n\n  lod", "line 3, column 3, at 'lod': expected one of begin, load,"),
        ("load words=1 words=2", "line 1, column 14, at 'words=2': words is given twice"),
        ("conv low=-129", "at 'low=-129': expected a number from -128 to 127"),
        ("save wait=conv,dsp", "expected one of load, save, conv, pool, eltwise"),
        ("end now", "expected name=value"),
    ] {
        let problem = isa::parse(text).unwrap_err().to_string();
        assert!(problem.contains(message), "{problem}");
    }
}

#[test]
fn every_token_is_needed_and_the_verifier_misses_none() {
    let mut count = 0;
    for program in compiled(0..30).into_iter().filter(|own| own.len() < 200) {
        for token in tokens(&program) {
            let flaw = verify(&without(&program, token, [true, true])).unwrap_err();
            assert!(matches!(flaw.problem, Problem::Hazard { .. }), "{flaw}");
            let flaw = verify(&without(&program, token, [true, false])).unwrap_err();
            assert!(matches!(flaw.problem, Problem::Deadlock { .. }), "{flaw}");
            assert!(verify(&without(&program, token, [false, true])).is_err());
            count += 1;
        }
    }
    assert!(count > 300, "{count}");
}

#[test]
fn the_simulator_reports_a_race() {
    let architecture = architecture(SMALL);
    let text =
        "load planes=1 rows=1 words=100\nsave region=activations planes=1 rows=1 words=100\nend";
    let program = isa::encode(&assembled(&(begin(&architecture) + text)));
    let runtime = Runtime::new(Box::new(Simulator::new(&architecture)), 1);
    let problem = run_bytes(&runtime, program, 100_000).unwrap_err();
    assert_eq!(problem, "instructions 1 and 2 use the same words at the same time");
}

#[test]
fn the_verifier_finds_bad_addresses_and_a_full_queue() {
    let load = "load planes=1 rows=1 words=8";
    let line = "target=99 planes=1 rows=1 columns=4 column_pitch=1";
    let product = format!("eltwise {line} pixels=2 multiplies=1");
    let depthwise = format!(
        "conv {line} height=1 width=9 kernel_y=1 kernel_x=1 stride_y=1 stride_x=2 dilation_y=1 \
         dilation_x=1 depth=1 depthwise=3"
    );
    let blocked = format!(
        "{load} wait=save\n{}save region=activations place=99 planes=1 rows=1 words=1 signal=load",
        format!("{load}\n").repeat(isa::QUEUE)
    );
    for (body, message) in [
        (
            &*format!("{load} place=2041"),
            "instruction 1: it reaches word 2048 of the features, which have 2048",
        ),
        (&format!("{load} address=4090"), "word 4097 of the constants"),
        (&format!("{load} buffer=biases place=121"), "of the biases"),
        (&format!("{load} buffer=tables place=505"), "of the tables, which have 512"),
        (&format!("{product} a_multiplier=0x40000"), "a_multiplier must be below 2^18"),
        (&format!("{depthwise} pixels=3"), "allow 2 pixels in a line"),
        (&blocked, "instruction 1: deadlock"),
    ] {
        let program = assembled(&format!("{}{body}\nend", begin(&architecture(SMALL))));
        let problem = verify(&program).unwrap_err().to_string();
        assert!(problem.contains(message), "{problem}");
    }
}

#[test]
fn the_simulator_stops_on_faults() {
    let architecture = architecture(SMALL);
    check_faults(&architecture, Box::new(Simulator::new(&architecture)));
}

#[test]
fn the_simulator_guards_its_registers() {
    let architecture = architecture(SMALL);
    check_registers(&architecture, &mut Simulator::new(&architecture));
}

#[test]
fn the_verifier_refuses_what_the_encoding_cannot_hold() {
    let pool = "pool height=1 width=1 kernel_y=1 kernel_x=1 stride_y=1 stride_x=1 dilation_y=1 \
        dilation_x=1 target=8 planes=1 rows=1 columns=1 column_pitch=1 pixels=1";
    let text = format!("{}{pool}\nend", begin(&architecture(SMALL)));
    let problem = |change: fn(&mut Extents, &mut Target, &mut Window, &mut Engines)| {
        let mut program = assembled(&text);
        let [
            Instruction { operation: Operation::Begin(_, extents), .. },
            Instruction { operation: Operation::Pool(target, window, _), signal, .. },
            _,
        ] = &mut program[..]
        else {
            panic!()
        };
        change(extents, target, window, signal);
        verify(&program).err().map(|flaw| flaw.to_string()).unwrap_or_default()
    };
    assert_eq!(problem(|_, _, window, _| (window.stride_y, window.pad) = (255, -128)), "");
    assert_eq!(
        problem(|_, _, window, _| window.stride_y = 256),
        "instruction 1: stride_y is 256, but must be from 0 to 255"
    );
    assert_eq!(
        problem(|_, _, window, _| window.pad = -129),
        "instruction 1: pad is -129, but must be from -128 to 127"
    );
    assert_eq!(
        problem(|extents, _, _, _| extents.constant_words = 1 << 28),
        "instruction 0: constant_words is 268435456, but must be from 0 to 268435455"
    );
    assert_eq!(
        problem(|_, _, _, signal| signal.0 = 32),
        "instruction 1: signal is 32, but must be from 0 to 31"
    );
    assert!(
        problem(|_, target, _, _| target.rows = usize::MAX).starts_with("instruction 1: rows is ")
    );
}
