//! Listing, verifying, repairing and removing what the cache holds.

use super::*;
use crate::hub::mock::OLDER_COMMIT;
use crate::hub::{FileState, HubCache, Pulled};

const GGUFS: &[&str] =
    &["m-Q4_0.gguf", "q8/m-Q8_0-00001-of-00002.gguf", "q8/m-Q8_0-00002-of-00002.gguf"];

impl Harness {
    pub(super) fn cache(&self) -> HubCache {
        HubCache { settings: self.settings.clone() }
    }

    pub(super) fn pull(&self, variant: &str) -> Result<Pulled, HubError> {
        self.cache().pull(&format!("{REPO}{variant}"), &mut |_, _| {})
    }

    pub(super) fn remove(&self, variant: &str) -> Result<u64, HubError> {
        self.cache().remove(&format!("{REPO}{variant}")).map(|removed| removed.freed_bytes)
    }

    /// The files that are not sound.
    fn faults(&self, variant: &str) -> Vec<(String, FileState)> {
        let files = self.cache().verify(&format!("{REPO}{variant}"), &mut |_| {}).unwrap();
        let faulty = files.into_iter().filter(|it| it.state != FileState::Sound);
        faulty.map(|it| (it.file, it.state)).collect()
    }

    pub(super) fn listed(&self) -> Vec<(String, u64)> {
        let models = self.cache().list().unwrap().into_iter().flat_map(|it| it.models);
        models.map(|it| (it.name, it.bytes)).collect()
    }

    pub(super) fn file(&self, commit: &str, file: &str) -> PathBuf {
        self.in_repo(&format!("snapshots/{commit}/{file}"))
    }

    /// Makes what the cache has an older revision, and gives the hub's `file` other bytes.
    fn publish(&self, file: &str) {
        fs::rename(self.file(COMMIT, ""), self.file(OLDER_COMMIT, "")).unwrap();
        fs::write(self.in_repo("refs/main"), OLDER_COMMIT).unwrap();
        let mut state = self.hub.state();
        state.older_files = state.files.clone();
        state.files.iter_mut().find(|it| it.0 == file).unwrap().1.push(b' ');
    }
}

fn flip_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn each_kind_of_damage_is_named_and_only_that_file_is_fetched_again() {
    let damages: [(fn(&Path), _); 3] = [
        (flip_bit, FileState::Damaged),
        (|path| fs::write(path, "").unwrap(), FileState::Damaged),
        (|path| fs::remove_file(path.canonicalize().unwrap()).unwrap(), FileState::Missing),
    ];
    let harness = Harness::new(PLAIN);
    assert_eq!(harness.pull("").unwrap().downloaded, ["config.json", "tokenizer.json", WEIGHTS]);
    // One is named by Git's SHA-1, and one by SHA-256.
    for file in ["config.json", WEIGHTS] {
        for (damage, state) in damages {
            harness.sent();
            damage(&harness.file(COMMIT, file));
            assert_eq!(harness.faults(""), [(file.into(), state)]);
            assert!(harness.hub.state().requests.is_empty());
            harness.pull("").unwrap();
            assert_eq!((harness.sent(), harness.faults("")), (vec![file.into()], vec![]));
            assert!(fs::read(harness.file(COMMIT, file)).unwrap() == content(file));
        }
    }
}

#[test]
fn a_repair_that_fails_leaves_no_dangling_link() {
    let harness = Harness::new(PLAIN);
    harness.pull("").unwrap();
    flip_bit(&harness.file(COMMIT, WEIGHTS));
    harness.hub.state().faults.push_back(Fault::FlipByte);
    assert!(matches!(harness.pull(""), Err(HubError::Damaged { .. })));
    assert_eq!(harness.faults(""), [(WEIGHTS.into(), FileState::Damaged)]);
}

#[test]
fn a_pull_takes_the_newest_revision_and_repairs_an_older_one() {
    let harness = Harness::new(PLAIN);
    harness.pull("").unwrap();
    harness.publish(WEIGHTS);
    flip_bit(&harness.file(OLDER_COMMIT, WEIGHTS));
    let Pulled { path, downloaded, repaired, .. } = harness.pull("").unwrap();
    assert_eq!([downloaded, repaired], [[WEIGHTS]; 2]);
    assert_eq!(path.unwrap(), harness.get("").unwrap());
    assert_eq!(harness.file(COMMIT, WEIGHTS).metadata().unwrap().len(), 200_001);
    assert!(fs::read(harness.file(OLDER_COMMIT, WEIGHTS)).unwrap() == content(WEIGHTS));
    assert_eq!(harness.remove("").unwrap(), 2 + 200_000 + 200_000 + 200_001);
    assert!(!harness.in_repo("").exists());
}

#[test]
fn a_damaged_file_that_the_hub_has_lost_is_reported_and_does_not_stop_a_pull() {
    let losses: [fn(&MockHub); 3] = [
        |hub| hub.state().is_squashed = true,
        |hub| hub.state().older_files.clear(),
        |hub| hub.state().faults.push_back(Fault::Status(403)),
    ];
    for lose in losses {
        let harness = Harness::new(PLAIN);
        harness.pull("").unwrap();
        harness.publish(WEIGHTS);
        harness.pull("").unwrap();
        flip_bit(&harness.file(OLDER_COMMIT, WEIGHTS));
        lose(&harness.hub);
        let pulled = harness.pull("").unwrap();
        assert_eq!(pulled.path, Some(harness.file(COMMIT, "")));
        let [lost] = &pulled.lost[..] else { panic!("{pulled:?}") };
        assert_eq!((&*lost.file, &*lost.revision), (WEIGHTS, OLDER_COMMIT));
        assert_eq!(harness.faults("@main"), []);
        assert_eq!(harness.cache().remove(&lost.model).unwrap().freed_bytes, 200_000);
        assert_eq!(harness.faults(""), []);
    }
}

#[test]
fn a_file_of_a_lost_commit_is_repaired_from_the_newest_that_has_the_same_bytes() {
    let harness = Harness::new(GGUFS);
    harness.pull(":Q4_0").unwrap();
    harness.publish(GGUFS[1]);
    harness.hub.state().is_squashed = true;
    flip_bit(&harness.file(OLDER_COMMIT, GGUFS[0]));
    assert_eq!(harness.pull("").unwrap().repaired, [GGUFS[0]]);
    assert_eq!(harness.faults(""), []);
}

#[test]
fn a_variant_means_one_model_and_a_bare_name_all_of_them() {
    let harness = Harness::new(GGUFS);
    harness.pull(":Q4_0").and_then(|_| harness.pull(":q8_0")).unwrap();
    let names = [0, 1].map(|at| format!("{REPO}:{}", GGUFS[at]));
    assert_eq!(harness.listed(), [(names[0].clone(), 200_000), (names[1].clone(), 400_000)]);
    assert!(matches!(harness.pull(""), Err(HubError::Choose { .. })));

    flip_bit(&harness.file(COMMIT, GGUFS[2]));
    assert_eq!([":Q4_0", ":Q8_0", ""].map(|it| harness.faults(it).len()), [0, 1, 1]);
    assert_eq!(harness.pull("").unwrap().repaired, [GGUFS[2]]);

    fs::remove_file(harness.file(COMMIT, GGUFS[2])).unwrap();
    assert_eq!(harness.faults(":Q8_0"), [(GGUFS[2].into(), FileState::Missing)]);
    assert_eq!(harness.listed().len(), 1);
}

#[test]
fn removing_a_variant_keeps_shared_blobs_and_leaves_no_ref_without_a_snapshot() {
    let harness = Harness::new(GGUFS);
    harness.hub.state().files.push(("twin-F16.gguf".into(), content(GGUFS[0])));
    harness.pull(":Q8_0").unwrap();
    harness.publish(GGUFS[1]);
    fs::write(harness.in_repo("refs/v1"), OLDER_COMMIT).unwrap();
    for variant in [":Q8_0", ":Q4_0", ":F16"] {
        harness.pull(variant).unwrap();
    }

    assert_eq!(harness.remove(":Q8_0").unwrap(), 600_001);
    let gone =
        [harness.file(OLDER_COMMIT, ""), harness.in_repo("refs/v1"), harness.file(COMMIT, "q8")];
    assert!(!gone.iter().any(|path| path.exists()));
    assert_eq!(harness.remove(":Q4_0").unwrap(), 0);
    assert!(harness.remove(":Q4_0").is_err());
    assert_eq!(harness.faults(":F16"), []);
    assert_eq!(harness.remove(":F16").unwrap(), 200_000);
    assert!(harness.cache().list().unwrap().is_empty());
}

#[test]
fn nothing_is_removed_during_a_download_or_by_a_path() {
    let harness = Harness::new(PLAIN);
    harness.pull("").unwrap();
    let lock = File::open(RepoCache::new(&harness.settings.cache, REPO).lock(CONFIG_HASH)).unwrap();
    lock.lock().unwrap();
    assert!(matches!(harness.remove(""), Err(HubError::Busy { .. })));
    for path in ["", ".", "..", "src", "owner/..", "owner--model", "owner/model:../x"] {
        assert!(matches!(harness.cache().remove(path), Err(HubError::NotAName(_))), "{path}");
    }
    assert_eq!(harness.listed(), [(REPO.into(), 400_002)]);
}

#[test]
fn an_unfinished_download_is_listed_and_does_not_verify() {
    let harness = Harness::with_faults(&[Fault::Status(404)]);
    harness.pull("").unwrap_err();
    let listed = harness.cache().list().unwrap();
    assert_eq!((&*listed[0].name, listed[0].bytes, listed[0].models.len()), (REPO, 200_002, 0));
    let verified = harness.cache().verify(REPO, &mut |_| {});
    assert!(matches!(verified, Err(HubError::NoWholeModel { .. })));
}

#[test]
fn a_blob_that_repositories_share_is_repaired_for_all_and_goes_with_the_last() {
    let harness = Harness::new(PLAIN);
    harness.pull("").unwrap();
    let cache = harness.settings.cache.canonicalize().unwrap();
    let blob = harness.file(COMMIT, WEIGHTS).canonicalize().unwrap();
    let entry = cache.join("blobs/aa").join("a".repeat(64));
    let other = cache.join("models--owner--other/blobs").join(blob.file_name().unwrap());
    [&entry, &other].iter().for_each(|path| cache::create_parent(path).unwrap());
    fs::write(cache.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    fs::rename(&blob, &entry).unwrap();
    let refs = [&blob, &other].map(|link| {
        std::os::unix::fs::symlink(&entry, link).unwrap();
        format!("{}\n", link.strip_prefix(&cache).unwrap().display())
    });
    fs::write(entry.with_extension("refs"), refs.concat()).unwrap();

    flip_bit(&entry);
    assert_eq!(harness.pull("").unwrap().repaired, [WEIGHTS]);
    assert!(fs::read(&other).unwrap() == content(WEIGHTS));
    assert_eq!((harness.remove("").unwrap(), other.exists()), (200_002, true));
    assert_eq!(
        (harness.cache().remove("owner/other").unwrap().freed_bytes, entry.exists()),
        (200_000, false)
    );
}

#[test]
fn removing_a_variant_spares_the_shared_blob_of_another_whatever_its_list_says() {
    let harness = Harness::new(GGUFS);
    for variant in [":Q8_0", ":Q4_0"] {
        harness.pull(variant).unwrap();
    }
    let cache = harness.settings.cache.canonicalize().unwrap();
    let blob = harness.file(COMMIT, GGUFS[0]).canonicalize().unwrap();
    let entry = cache.join("blobs/aa").join("a".repeat(64));
    cache::create_parent(&entry).unwrap();
    fs::write(cache.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    fs::rename(&blob, &entry).unwrap();
    std::os::unix::fs::symlink(&entry, &blob).unwrap();
    fs::write(entry.with_extension("refs"), "models--owner--former-name/blobs/0\n").unwrap();

    harness.remove(":Q8_0").unwrap();
    assert_eq!(harness.faults(":Q4_0"), []);
}
