"""A Flower app whose sites only send back what they get: the yardstick of `deployment.py`."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()


@client.train()
def echo(message, context):
    return Message(message.content, reply_to=message)


@server.main()
def main(grid, context):
    settings, seconds = context.run_config, []
    while len(nodes := list(grid.get_node_ids())) < settings["sites"]:
        time.sleep(1)
    for _ in range(settings["rounds"]):
        start = time.perf_counter()
        array = Array(np.random.default_rng().random(settings["bytes"] // 8))
        content = RecordDict({"weights": ArrayRecord({"all": array})})
        waiting = set(grid.push_messages([Message(content, node, "train") for node in nodes]))
        while waiting:  # as often as tppr looks; send_and_receive would wait 3 s each time
            time.sleep(0.2)
            for reply in grid.pull_messages(waiting):
                assert not reply.has_error(), reply.error
                waiting.remove(reply.metadata.reply_to_message_id)
        seconds.append(time.perf_counter() - start)
    Path(settings["result"]).write_text(json.dumps(seconds))
