import signal

import pytest

import halfsight as hs
from halfsight.utils.interrupts import raise_on_signals

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


@pytest.mark.parametrize("first_signal", SIGNALS)
def test_later_signals_do_not_interrupt_the_save(first_signal):
    handlers = list(map(signal.getsignal, SIGNALS))
    later_signals = [signal.SIGTERM, signal.SIGUSR2]
    with raise_on_signals(*SIGNALS) as received_signals:
        with pytest.raises(hs.Interrupted) as error_info:
            signal.raise_signal(first_signal)
        for signal_number in later_signals:
            signal.raise_signal(signal_number)
        assert received_signals == [first_signal, *later_signals]
    assert error_info.value.signal == first_signal
    assert list(map(signal.getsignal, SIGNALS)) == handlers


def test_second_sigint_abandons_the_save():
    with raise_on_signals(*SIGNALS):
        for _ in range(2):
            with pytest.raises(hs.Interrupted):
                signal.raise_signal(signal.SIGINT)


def test_outer_context_keeps_its_signal_after_inner_context_exits():
    with raise_on_signals(signal.SIGUSR2, signal.SIGTERM) as received_signals:
        with pytest.raises(hs.Interrupted), raise_on_signals(signal.SIGINT):
            signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGTERM)
        assert received_signals == [signal.SIGUSR2, signal.SIGTERM]
    assert received_signals == []
