use ulid::Ulid;

use super::*;

const ROTATE_SIZE: u64 = 1000;
const HOUR: Duration = Duration::from_secs(3600);

fn retention(dir: &Path, retain: Option<Duration>, max_total: Option<u64>) -> Retention {
    let config = config::Audit {
        dir: dir.to_owned(),
        key: None,
        required: false,
        stdout: false,
        otlp: None,
        rotate_size: ROTATE_SIZE,
        rotate_every: HOUR,
        retain,
        max_total,
        content: None,
    };
    // Nobody reads the queue, so deletions leave tombstones.
    Retention::new(config, Ulid::nil().to_string(), WriteQueue::new().0)
}

/// Returns a locked file that was last written this many hours ago.
fn store(dir: &Path, (instance, index): (u128, u64), suffix: &str, size: u64, hours: u32) -> SegmentFile {
    let path = dir.join(segment::name(&Ulid::from(instance).to_string(), index) + suffix);
    let segment = SegmentFile::create(path, &vec![b'x'; size as usize]).unwrap();
    segment.file.set_modified(SystemTime::now() - hours * HOUR).unwrap();
    segment
}

#[test]
fn segments_that_are_open_or_about_to_be_compressed_push_no_closed_one_out() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let closed = [1, 2].map(|index| store(dir, (0, index), COMPRESSED, 500, 9 - index as u32).path);
    // Each of three replicas has one segment that waits for compression, and one that is open.
    let _locked =
        [(0, 3), (0, 4), (1, 1), (1, 2), (2, 1), (2, 2)].map(|id| store(dir, id, PLAIN, ROTATE_SIZE, 0));
    drop(store(dir, (3, 1), PLAIN, ROTATE_SIZE, 0));
    let held =
        HeldSegments { recovered: vec![store(dir, (4, 1), PLAIN, ROTATE_SIZE, 0)], failed: Vec::new() };
    assert!(!retention(dir, None, Some(2 * ROTATE_SIZE)).sweep(&held).unwrap());
    assert!(retention(dir, None, Some(2 * ROTATE_SIZE - 1)).sweep(&held).unwrap());
    assert_eq!(closed.map(|path| path.exists()), [false, true]);
}

#[test]
fn segments_that_stay_plain_count_at_their_size() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let oldest = store(dir, (0, 1), COMPRESSED, 100, 3).path;
    let abandoned = store(dir, (0, 2), PLAIN, 500, 2).path;
    let held = HeldSegments { recovered: Vec::new(), failed: vec![store(dir, (0, 3), PLAIN, 500, 1)] };
    let _open = store(dir, (0, 4), PLAIN, 1, 0);
    retention(dir, None, Some(2 * ROTATE_SIZE)).sweep(&held).unwrap();
    assert_eq!([&oldest, &abandoned, &held.failed[0].path].map(|path| path.exists()), [false, true, true]);
}

#[test]
fn a_new_tombstone_gets_no_later_cutoff_than_retention_could_have_given_it() {
    for (retain, max_total, expected_hours) in [
        (Some(5 * HOUR), None, Some(5)),
        (Some(HOUR), None, Some(2)),
        (Some(5 * HOUR), Some(1 << 20), Some(2)),
        (None, Some(1 << 20), Some(2)),
        (None, None, None),
    ] {
        let dir = tempfile::tempdir().unwrap();
        store(dir.path(), (0, 1), TOMBSTONE, 0, 0);
        let _open = store(dir.path(), (0, 2), PLAIN, 1, 2);
        let mut retention = retention(dir.path(), retain, max_total);
        retention.sweep(&HeldSegments::default()).unwrap();
        let hours =
            retention.unlogged.values().next().map(|cutoff| cutoff.elapsed().unwrap().as_secs() / 3600);
        assert_eq!(hours, expected_hours, "{retain:?} {max_total:?}");
    }
}
