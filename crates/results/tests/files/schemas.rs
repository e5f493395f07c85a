//! The published JSON Schemas are those of the types.

use std::path::Path;

use kvferry_results::handoff::HandoffResult;
use kvferry_results::handoff_set::HandoffSet;
use kvferry_results::profile::AttentionProfile;
use kvferry_results::sparse::SparseResult;
use kvferry_results::transfer::TransferResult;
use schemars::schema_for;
use serde_json::{Value, json};

#[test]
fn the_published_schemas_are_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/formats");
    for (name, schema) in [
        ("handoff.schema.json", schema_for!(HandoffResult)),
        ("handoff-set.schema.json", schema_for!(HandoffSet)),
        ("profile.schema.json", schema_for!(AttentionProfile)),
        ("sparse.schema.json", schema_for!(SparseResult)),
        ("transfer.schema.json", schema_for!(TransferResult)),
    ] {
        let path = folder.join(name);
        if std::env::var_os("KVFERRY_UPDATE_SCHEMAS").is_some() {
            kvferry_files::write_json(&path, &schema).unwrap();
        }
        let published: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        assert!(published == json!(schema), "{name} is stale: rerun with KVFERRY_UPDATE_SCHEMAS=1");
    }
}
