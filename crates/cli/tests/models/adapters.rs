//! Folders that hold more, or other, than the plain weights.

use serde_json::{Value, json};

use crate::fixture::{Folder, number};
use crate::refusals::assert_refused;

fn top1(folder: &Folder, flags: &str) -> f64 {
    number(&folder.profile(&format!("--precision f32 {flags}")).0["overall"]["top1"]["mean"])
}

fn header(file: &[u8]) -> (Value, &[u8]) {
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    (serde_json::from_slice(header).unwrap(), data)
}

fn safetensors(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// Of full rank: at a scale of 1 it adds each query weight to itself.
fn write_adapter(folder: &Folder, into: &str, settings: Value) {
    let file = std::fs::read(folder.path("model/model.safetensors")).unwrap();
    let ((base, weights), mut header, mut data) = (header(&file), json!({}), Vec::new());
    let identity =
        Vec::from_iter((0..64 * 64).flat_map(|at| f32::from(at % 65 == 0).to_le_bytes()));
    for layer in 0..3 {
        let module = format!("model.layers.{layer}.self_attn.q_proj");
        let start = number(&base[format!("{module}.weight")]["data_offsets"][0]) as usize;
        for (half, bytes) in [("A", &weights[start..][..identity.len()]), ("B", &identity[..])] {
            header[format!("base_model.model.{module}.lora_{half}.weight")] = json!({"dtype": "F32", "shape": [64, 64], "data_offsets": [data.len(), data.len() + bytes.len()]});
            data.extend(bytes);
        }
    }
    let mut config = json!({"peft_type": "LORA", "r": 64, "base_model_name_or_path": "model", "rank_pattern": {}});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    std::fs::create_dir_all(folder.path(into)).unwrap();
    folder.write(&format!("{into}/adapter_config.json"), config.to_string());
    folder.write(&format!("{into}/adapter_model.safetensors"), safetensors(&header, &data));
}

#[test]
fn an_adapter_is_applied_beside_its_base_or_apart_from_it() {
    let tripled = top1(&Folder::with_query_gain(3.0), "");
    for (into, settings) in [
        ("model", json!({"lora_alpha": 128})),
        ("tuned", json!({"lora_alpha": 16, "use_rslora": true})),
    ] {
        let folder = Folder::new();
        write_adapter(&folder, into, settings);
        assert!((top1(&folder, &format!("--model {into}")) - tripled).abs() < 1e-4, "{into}");
    }
}

#[test]
fn an_adapter_of_another_kind_is_refused_by_name() {
    for (name, value) in [
        ("use_dora", json!(true)),
        ("peft_type", json!("IA3")),
        ("init_lora_weights", json!("pissa")),
    ] {
        let folder = Folder::new();
        write_adapter(&folder, "model", json!({name: value}));
        assert_refused(&mut folder.profile_command(""), 1, name);
    }
}

#[test]
fn a_tied_table_may_have_either_name() {
    let folder = Folder::new();
    let (usual, file) =
        (top1(&folder, ""), std::fs::read(folder.path("model/model.safetensors")).unwrap());
    let (mut names, data) = header(&file);
    names["lm_head.weight"] =
        names.as_object_mut().unwrap().remove("model.embed_tokens.weight").unwrap();
    folder.write("model/model.safetensors", safetensors(&names, data));
    assert_eq!(top1(&folder, ""), usual);
}
