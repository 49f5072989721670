//! The names that reports and compiled files of format version 1 give to algorithms and schedules.

use fewmul_compiler::{AlgorithmId, Algorithms, Family, Schedule, UnknownName};

#[test]
fn an_algorithm_reads_back_from_its_name() {
    let winograd = |variant, tile| AlgorithmId::variant(Family::Winograd, variant).with_tile(tile);
    for (name, id) in [
        ("direct", Family::Direct.into()),
        ("direct-1x1-siblings", AlgorithmId::variant(Family::Direct, "1x1-siblings")),
        ("winograd-fused", AlgorithmId::variant(Family::Winograd, "fused")),
        ("winograd-f4", winograd("", [4, 4])),
        ("winograd-f6x4", winograd("", [6, 4])),
        ("winograd-f2-lanes", winograd("lanes", [2, 2])),
        ("conv-folded", AlgorithmId::variant(Family::Conv, "folded")),
    ] {
        assert_eq!((name.parse(), id.to_string()), (Ok(id), name.to_owned()));
    }
    let chain = Algorithms(vec![winograd("", [4, 4]), Family::Pool.into()]);
    assert_eq!(chain.to_string(), "winograd-f4+pool");
    assert_eq!("winograd-f4+pool".parse(), Ok(chain));
    for name in ["", "fft", "direct+", "direct-with-a-variant-that-is-far-too-long"] {
        assert_eq!(name.parse::<Algorithms>(), Err(UnknownName), "{name}");
    }
}

#[test]
fn a_preference_is_met_by_whatever_has_its_parts() {
    for (wanted, met, unmet) in [
        ("direct", "direct-1x1", "dense"),
        ("winograd", "winograd-planar", "direct-planar"),
        ("winograd-f4", "winograd-f4x2", "winograd-f2x4"),
        ("winograd-f4x2", "winograd-f4x2", "winograd-f4"),
        ("winograd-f6", "winograd-f6", "winograd-planar"),
        ("winograd-fused", "winograd-f2-fused", "winograd-f2-unfused"),
    ] {
        let [wanted, met, unmet] =
            [wanted, met, unmet].map(|name| name.parse::<AlgorithmId>().unwrap());
        assert!(met.satisfies(wanted) && !unmet.satisfies(wanted), "{wanted}");
    }
}

#[test]
fn a_schedule_reads_back_from_its_text() {
    for (text, schedule) in [
        ("", Schedule::Fixed),
        ("rows in 12, filters in 2", Schedule::Split { row_groups: 12, filter_parts: 2 }),
        ("strips of height 8", Schedule::DepthFirst { height: 8 }),
        ("blocks of 128x64", Schedule::Blocks { size: [128, 64], k_splits: 1 }),
        (
            "blocks of 16x128, the depth in 4 parts",
            Schedule::Blocks { size: [16, 128], k_splits: 4 },
        ),
        ("blocks of 128x64, the tiles in 6 chunks", Schedule::Chunks { size: [128, 64], count: 6 }),
        ("32 pixels to a wave", Schedule::Waves { pixels: 32 }),
        (
            "7 × 4x28 pixels",
            Schedule::Tiles { count: 7, size: [4, 28], images: 1, filter_blocks: 1 },
        ),
        (
            "1 × 7x7 pixels of 8 images",
            Schedule::Tiles { count: 1, size: [7, 7], images: 8, filter_blocks: 1 },
        ),
        (
            "1 × 7x7 pixels of 4 images, in 3 blocks of filters",
            Schedule::Tiles { count: 1, size: [7, 7], images: 4, filter_blocks: 3 },
        ),
        (
            "1 × 7x7 pixels, in 16 blocks of filters",
            Schedule::Tiles { count: 1, size: [7, 7], images: 1, filter_blocks: 16 },
        ),
    ] {
        assert_eq!((text.parse(), schedule.to_string()), (Ok(schedule), text.to_owned()));
    }
    for text in ["rows in 2", "strips of height -1", "strips of height 99999999999999999999999"] {
        assert_eq!(text.parse::<Schedule>(), Err(UnknownName), "{text}");
    }
}
