"""Has Ray Serve send each call to the replica that the frontend named."""

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class NamedReplicaRouter(RequestRouter):
    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """If that one has gone, any other declines the call, and the frontend chooses again."""
        if not pending_request:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        name = pending_request.kwargs.get("to")
        return [
            [it for it in candidate_replicas if it.replica_id.unique_id == name],
            candidate_replicas,
        ]
