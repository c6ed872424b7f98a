"""The public names. They are kept for good: add to these lists, and never take from them."""

import importlib
import inspect
import re

OPTIMIZER = "add_param_group load_state_dict state_dict step"
WRAPPING = f"{OPTIMIZER} defaults optimizer param_groups state zero_grad"
TABLE = """embedding_dim extra_repr forward from_pretrained grad mean_grad name named_modules num_embeddings
    export num_rows prefetch padding_idx read_rows requires_grad_ scale_grad_by_freq zero_grad"""
READING = "address fetch info keys num_rows publish pull read_rows row_sparse_pull"
ROLE = "compose done round run"
ERRORS = """AuthError CheckpointError CheckpointNotFound Deadlock JobEnded KVStoreError Mismatch ServerLost
    Timeout UnknownKey WorkerLost"""

# For each module its names, and for each of those the members that our own code gives it.
PUBLIC = {
    "kvstore": {
        **dict.fromkeys(
            f"""{ERRORS} __version__ connect create ddp_comm_hook distributed federated integrations model
            patch read_only_token""".split(),
            "",
        ),
        "Client": f"{READING} close delete scope",
        "KeyInfo": "dtype key nbytes scope shape sparse version",
        "DistributedDataParallel": """broadcast_buffers bucket_bytes_cap clip_grad_norm_ device device_ids
            find_unused_parameters forward join join_device join_hook kv module name no_sync output_device
            process_group register_comm_hook require_backward_grad_sync static_graph synchronize device_type
            dim forward_sync_buffers gradient_as_bucket_view is_multi_device_module mixed_precision
            parameters_to_ignore require_forward_param_sync""",
        "DistributedOptimizer": "optimizer",  # Its other members are those of the optimizer that it is given.
        "ElasticSampler": "brief_state_dict epoch load load_state_dict set_epoch state_dict",
        "Embedding": TABLE,
        "EmbeddingBag": f"{TABLE} include_last_offset mode",
        "GradScaler": "step",
        "Handle": "add_done_callback has_data is_completed wait weight",
        "KVStore": f"""{READING} delete
            all_gather_object all_reduce barrier broadcast broadcast_object close elastic enter
            generation get_optimizer_state gradient_compression init init_table is_main joined_late
            load_checkpoint local_rank next_step num_workers pull push pushpull rank register_state
            row_sparse_pull save_checkpoint scope set_gradient_compression set_hyperparameters set_optimizer
            set_optimizer_state set_updater stats step type wait OPTIMIZER is_capable""",
        "StopTimer": "close elapsed expired load_state_dict should_stop state_dict terminated",
        "TableOptimizer": f"{OPTIMIZER} zero_grad",
        "EmbeddingBagCollection": "forward prefetch",
        "Rows": "ids indices is_sparse rows values",
    },
    "kvstore.model": {"initialize_kvstore": "", "update_params": "", "update_params_on_kvstore": ""},
    "kvstore.distributed": {
        "Communicator": "barrier current_worker finalize is_main kv num_workers rank workers",
        "DistributedLearner": f"{WRAPPING} communicator synchronized total_number_of_samples_seen",
        "DiLoCo": f"{WRAPPING} communicator synchronize synchronized total_number_of_samples_seen",
        "diloco": "",
        "WorkerDescriptor": "global_rank host_id",
        "block_momentum_distributed_learner": "",
        "data_parallel_distributed_learner": "",
        "mpi_communicator": "",
    },
    "kvstore.federated": {
        "Composer": "print run",
        "Loop": "",
        "MiddleAggregator": f"""{ROLE} distribute fetch finish gather join_timeout listen nobody_came upload
            wait_for_trainers""",
        "Tasklet": "name set_continue_fn",
        "TopAggregator": f"""{ROLE} checkpoint evaluate finish gather join_timeout listen load model
            open_round register_state rounds sample_count save sites still_open timer update
            wait_for_sites""",
        "Trainer": f"{ROLE} fetch model sample_count train train_and_count upload",
    },
}


def members(thing):
    names = set()
    for kind in getattr(thing, "__mro__", ()):
        if kind.__module__.startswith(("kvstore", "kvserver")):
            names |= {*vars(kind), *re.findall(r"self\.(\w+)(?=[\w, .]* = |: )", inspect.getsource(kind))}
    return {
        name for name in names | set(getattr(thing, "__annotations__", ()) if names else ()) if name[0] != "_"
    }


def test_the_public_names_are_these_and_no_others():
    for path, expected in PUBLIC.items():
        module = importlib.import_module(path)
        found = {name: members(getattr(module, name)) for name in module.__all__}
        assert found == {name: set(text.split()) for name, text in expected.items()}
