"""Investigates firings and delivers them, in tasks of its own so that a slow receiver delays no evaluation."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import anyio

from spikeline.core.errors import SpikelineError, Unavailable
from spikeline.core.masking import mask
from spikeline.core.tasks import Notifier
from spikeline.outbound.client import Client, Request
from spikeline.secrets import Vault, explain
from spikeline.store.database import Store
from spikeline.triggers import history
from spikeline.triggers.config import Receiver
from spikeline.triggers.messages import message_for
from spikeline.triggers.questions import Investigate, Question, answer

DELIVERY_SECONDS = 10
MAX_ANSWER_BYTES = 1 << 20
MAX_RETRY_SECONDS = 60
MIN_RETRIES = 10
GIVE_UP_AFTER = timedelta(days=1)


async def send(url: str, receiver: Receiver, notice: dict[str, Any], investigation: dict[str, Any]) -> None:
    headers = {"Content-Type": "application/json", "Idempotency-Key": notice["id"]}
    async with Client(seconds=DELIVERY_SECONDS, max_bytes=MAX_ANSWER_BYTES) as client:
        response = await client.send(
            Request(url, "POST", headers, message_for(receiver, notice, investigation))
        )
    # An error page tends to repeat the path, which is the secret.
    response.require_success(quote_body=False)


@dataclass(frozen=True)
class Outbox:
    store: Store
    vault: Vault
    job_id: int
    changed: Notifier

    async def keep_investigating(self, investigate: Investigate) -> NoReturn:
        while True:
            changed = self.changed.next
            async with self.store.control() as connection:
                question = await history.next_question(connection, self.job_id)
            if question is None:
                await changed.wait()
                continue
            await self.vault.load_for_masking()
            arguments, investigation = await answer(investigate, Question(**question))
            async with self.store.writing() as connection:
                await history.set_answer(connection, self.job_id, question, mask(arguments), investigation)
            self.changed.send()

    async def keep_delivering(self, receiver: Receiver, reference: str) -> NoReturn:
        while True:
            changed = self.changed.next
            async with self.store.control() as connection:
                delivery = await history.next_delivery(connection, self.job_id, receiver)
            if delivery and delivery.due_in_seconds <= 0:
                await anyio.sleep(await self._attempt(receiver, reference, delivery))
            else:
                with anyio.move_on_after(delivery.due_in_seconds if delivery else None):
                    await changed.wait()

    async def _attempt(self, receiver: Receiver, reference: str, delivery: history.PendingDelivery) -> float:
        """Returns how long the receiver is to be left alone, whatever else is due."""
        state, fault, retry_in, pause = "delivered", None, 0.0, 0.0
        try:
            url = await self.vault.reveal_address(reference)
            await self.vault.load_for_masking()
            await send(url, receiver, delivery.notice, delivery.investigation)
        except SpikelineError as error:
            # After a sleep, the first attempt may be a day old and find the network not yet back.
            is_final = delivery.age >= GIVE_UP_AFTER and delivery.attempts >= MIN_RETRIES
            state = "failed" if is_final else "pending"
            fault = f"Delivery to the {receiver} receiver failed. {explain(error)}"
            pause = max(1, (error.retry_after or 0) if isinstance(error, Unavailable) else 0)
            retry_in = max(pause, min(2 ** min(delivery.attempts, 16), MAX_RETRY_SECONDS))
        async with self.store.writing() as connection:
            if state == "delivered":
                await history.retry_failed(connection, self.job_id, receiver)
            await history.record_attempt(
                connection, delivery.firing_id, receiver, state, fault, timedelta(seconds=retry_in)
            )
        return pause
