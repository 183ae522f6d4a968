"""IQL, VDN, QMIX, weighted QMIX, QTRAN, QPLEX, Qatten, PQN, DIAL and RIAL."""
