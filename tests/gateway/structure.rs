//! What the docs promise about the tree itself.

use std::fs;
use std::path::{Path, PathBuf};

use crate::commands::run;

/// A module may use only those before it.
const LAYERS: &str = "core::sync core::words core::stats core::holdings core::wire core::engine core::answer core::measure core::routing core::config core::sampling core::experiment \
    core::drift core::record core::metric core::guard core::moves core::health core::response core::metering core::fleet core::request core::mirror core::legs core::planner core::measuring core::quota core::retry core::outlier core::journal core::explain core::replay \
    tools::plot tools::page tools::simulate proxy::net proxy::otel proxy::audit proxy::telemetry proxy::services proxy::backends proxy::gateway \
    tools::report tools::usage tools::statement proxy::admin tools::mock tools::probe tools::replay tools::lint cli";
const LAST_PURE: &str = "tools::simulate";
const IMPURE: [&str; 9] =
    ["tokio", "hyper", "std::fs", "std::env", "TcpStream", "Instant", "::now(", "fastrand", "getrandom"];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files(path: PathBuf, extension: &str) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path(), extension)).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().is_some_and(|found| found == extension).then(|| path.clone()))
        }
    }
}

/// Returns the place in `LAYERS` of the module that a path such as `core::config::Key` is in.
fn layer_of(path: &str) -> usize {
    let holds =
        |layer: &str| path.strip_prefix(layer).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric));
    LAYERS.split_whitespace().position(holds).unwrap_or_else(|| panic!("{path:.40} is in no layer"))
}

#[test]
fn layers_go_one_way_and_the_first_ones_are_pure() {
    for file in files(root().join("src"), "rs") {
        let path = file.strip_prefix(root().join("src")).unwrap().to_str().unwrap().replace('/', "::");
        if ["lib.rs", "main.rs", "core.rs", "proxy.rs", "tools.rs"].contains(&&*path)
            || path.contains("tests")
        {
            continue;
        }
        let text = fs::read_to_string(&file).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for used in code.split("crate::").skip(1) {
            assert!(layer_of(used) <= layer_of(&path), "{path} uses {used:.40}");
        }
        if layer_of(&path) <= layer_of(LAST_PURE) {
            assert!(!IMPURE.iter().any(|word| code.contains(word)), "{path} is not pure");
        }
    }
}

#[test]
fn every_configuration_in_config_and_in_the_docs_is_valid() {
    let pages = files(root().join("docs"), "md")
        .into_iter()
        .chain([root().join("README.md")])
        .map(|page| fs::read_to_string(page).unwrap());
    let blocks = pages.flat_map(|page| {
        page.split("```toml\n")
            .skip(1)
            .map(|block| block.split("```").next().unwrap().to_owned())
            .collect::<Vec<_>>()
    });
    let configs: Vec<_> = files(root().join("config"), "toml")
        .into_iter()
        .map(|path| fs::read_to_string(path).unwrap())
        .chain(blocks)
        .collect();
    let defaults = fs::read(root().join("config/generation_config.json")).unwrap();
    assert!(configs.len() > 5);
    for config in configs {
        // Each secret gets a file of its own in place of its variable.
        let config = config.replace("\"env:", "\"file:");
        let secrets = config
            .split("\"file:")
            .skip(1)
            .map(|rest| rest.split('"').next().unwrap())
            .map(|name| (name, name.as_bytes()));
        let (status, said) = run(
            "check --config a.toml",
            &[("a.toml", config.as_bytes()), ("generation_config.json", &defaults)]
                .into_iter()
                .chain(secrets)
                .collect::<Vec<_>>(),
        );
        assert_eq!(status, 0, "{config}\n{said}");
    }
}
