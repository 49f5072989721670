//! Sizes are printed in the units that they are parsed in.

use fewmul_ir::size::{format, over_limit, parse};

#[test]
fn every_unit_is_a_power_of_1024() {
    for text in ["512M", "512m", "512MB", "512 MiB", "0.5G", "524288k", "536870912", "536870912B"] {
        assert_eq!(parse(text), Ok(512 << 20), "{text}");
    }
    for text in ["", "0", "0.5", "M", "-1M", "1e9", "1,5G", "1.2.3K", "5 bytes", "2MM", "lots"] {
        assert!(parse(text).is_err(), "{text}");
    }
    assert_eq!(parse("99999999999T"), Ok(usize::MAX));
    assert_eq!([0, 1023, 1536, 2 << 30].map(format), ["0 B", "1023 B", "1.5 KiB", "2.0 GiB"]);
}

#[test]
fn a_printed_need_suffices_as_a_limit() {
    let near_units = (1..6).flat_map(|power| [-1, 0, 1].map(|by| (1isize << (10 * power)) + by));
    for needed in near_units.chain((1..39).map(|power| 3isize.pow(power))).map(|own| own as usize) {
        let message = over_limit(needed, 1);
        let given_back = parse(message.split_once(',').unwrap().0).unwrap();
        assert!((needed..=needed + needed / 10).contains(&given_back), "{needed}: {message}");
    }
    assert!(over_limit(usize::MAX, 1).starts_with("16.0 EiB"));
}

#[test]
fn a_need_never_looks_equal_to_the_limit() {
    assert_eq!(over_limit(1025, 1024), "1.1 KiB, which is over the memory limit of 1.0 KiB");
    assert_eq!(over_limit(1100, 1099), "1100 B, which is over the memory limit of 1099 B");
}
